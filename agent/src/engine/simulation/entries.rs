//! Checks after every step that each repair entry is what a whole reconcile would decide.

use std::time::Duration;

use cgwarden_model::{
    identity::ManagedId,
    setting::{BySetting, File, Key, Reading},
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    node::{Node, writer},
    step::{Fate, Step, steps_with_operator},
};
use crate::{
    clock::Time,
    engine::state::State,
    ledger::{ForeignWrite, Via},
    plan::{self, Action, Observed},
};

const PROBES: [(File, &str); 3] =
    [(File::CpuMax, "9000 100000"), (File::MemoryMax, "8192"), (File::PidsMax, "9")];

/// Returns how many entries would answer a foreign write right now, and checks each of them.
fn check_entries(node: &Node) -> usize {
    let now = node.engine.clock().now() + Duration::from_micros(1);
    let of_cgroup =
        |state: &State, id: &ManagedId| PROBES.map(|probe| check(state, id, probe, now));
    node.engine.read_each(of_cgroup).into_iter().flatten().count()
}

fn check(state: &State, id: &ManagedId, (file, text): (File, &str), now: Time) -> Option<File> {
    let (managed, context) =
        (state.ledger.get(id)?, state.context.plan_context(state.ledger.curve(), now));
    let (cgroup, key) = (managed.cgroup(), Key::from(file));
    let write = ForeignWrite { time: now, writer: Some(writer()), text: Some(text.into()) };
    let repair =
        state.repair_entries.get(id)?.repair((cgroup, managed.into()), file, &write, context)?;
    assert!(cgroup.window().is_none() && !cgroup.is_paused() && context.mode.pause.is_none());

    let files = BySetting::from_iter([(key.clone(), Reading::Value(key.read(text).unwrap()))]);
    let observed = Observed { dirs: vec![files], ..Observed::default() };
    let targets = plan::targets(cgroup, vec![key], context);
    let decisions = plan::decide(cgroup, managed.into(), &targets, &observed, context);
    assert_eq!(decisions[0].action, Action::Write);
    assert_eq!(format!("{:?}", repair.decision), format!("{:?}", decisions[0]));
    assert_eq!([repair.step], plan::order(&decisions, &observed, context)[..]);
    Some(file)
}

fn node_with_entries(via: Via) -> Node {
    let mut node = Node::new(via);
    node.take(&Step::Start { pod: 0, size: 4, lies: None });
    node.calm_down();
    // The container has three, and its pod has one.
    assert_eq!(check_entries(&node), 4);
    node
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn an_entry_is_always_what_a_reconcile_would_decide(steps in steps_with_operator(), uses_nri: bool) {
        let mut node = node_with_entries(if uses_nri { Via::Nri } else { Via::Proxy });
        for step in &steps {
            node.take(step);
            check_entries(&node);
        }
    }
}

#[test]
fn an_entry_ends_at_once_with_a_window_a_pause_the_mode_or_its_claim() {
    let window = [Step::Resize { container: 0, size: 4 }, Step::Hook(0, Fate::Once)];
    let others =
        [Step::PausePod(0), Step::PauseNode, Step::Policy(2), Step::Policy(3), Step::Crash];
    for steps in others.chunks(1).chain([&window[..]]) {
        let mut node = node_with_entries(Via::Proxy);
        for step in steps {
            node.take(step);
        }
        let of_container = node.engine.read_each(|state, id| {
            let now = node.engine.clock().now() + Duration::from_micros(1);
            PROBES.map(|probe| {
                check(state, id, probe, now).filter(|_| matches!(id, ManagedId::Container(_)))
            })
        });
        assert_eq!(of_container.into_iter().flatten().count(), 0, "{steps:?}");
    }
}

#[test]
fn an_event_that_comes_twice_is_one_drift() {
    let mut node = node_with_entries(Via::Proxy);
    node.take(&Step::Store);
    node.take(&Step::Overwrite(0, 2));
    for fate in [Fate::Twice, Fate::Once] {
        node.take(&Step::Event(0, fate));
        node.work(1000, None);
    }
    assert_eq!(node.read("kubepods/podu0/c1")[2], "64");
    assert_eq!(node.engine.update(|state, _| state.journal.take_events()).len(), 1);
}
