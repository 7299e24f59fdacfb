//! What must hold in the simulation.

use std::collections::{BTreeMap, HashSet};

use cgwarden_model::{event::Detail, identity::ManagedId, policy::Loaded, setting::State};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    node::{BYSTANDERS, FILES, Node, POLICY},
    step::{Fate, Step, steps},
};
use crate::{
    clock::Time,
    engine::{policies, start, status},
    ledger::Via,
};

/// Takes the steps, lets the node calm down, and checks that everything is as the policy says.
fn converges(via: Via, steps: &[Step]) -> Result<(), TestCaseError> {
    let mut node = Node::new(via);
    for step in steps {
        node.take(step);
    }
    node.calm_down();
    for (id, container) in &node.running {
        let (directory, [cpu, memory, pids]) =
            (&container.directory, node.read(&container.directory));
        prop_assert_eq!((cpu, &*pids), (format!("{} 100000", container.size * 1000), "64"));
        prop_assert_eq!(memory, (container.size << 25).to_string(), "the memory limit of {}", id);
        prop_assert_eq!(
            node.read(directory.rsplit_once('/').unwrap().0),
            ["max 100000", "max", "99"]
        );
    }
    for directory in BYSTANDERS {
        prop_assert_eq!(node.read(directory), FILES.map(|(_, value)| value));
    }
    let tracked = node.engine.read_each(|state, id| {
        let ManagedId::Container(container) = id else { return None };
        let has_window = state.ledger.cgroup(id)?.window().is_some();
        Some((container.to_string(), (status::states(state, id).into_iter().max(), has_window)))
    });
    let expected = node.running.keys().map(|id| (id.clone(), (Some(State::Enforced), false)));
    prop_assert_eq!(BTreeMap::from_iter(tracked), expected.collect::<BTreeMap<_, _>>());
    let pods: HashSet<_> = node.running.values().map(|container| &container.pod.uid).collect();
    prop_assert_eq!(node.engine.read(|state| state.ledger.pods().len()), pods.len());
    // The root and `kubepods` are watched once there has been a pod.
    let others = node.kernel.ring().watched.len() - pods.len() - node.running.len();
    prop_assert!(others == 2 || others == 0 && pods.is_empty(), "{others} other watches");
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 4096, ..ProptestConfig::default() })]

    #[test]
    fn behind_the_proxy_the_loop_converges_and_writes_only_inside_its_pods(steps in steps()) {
        converges(Via::Proxy, &steps)?;
    }

    #[test]
    fn under_nri_the_loop_converges_and_writes_only_inside_its_pods(steps in steps()) {
        converges(Via::Nri, &steps)?;
    }
}

fn node_with_one_container() -> Node {
    let mut node = Node::new(Via::Proxy);
    node.take(&Step::Start { pod: 0, size: 4, lies: None });
    node.calm_down();
    node.take(&Step::Store);
    node
}

#[test]
fn an_announced_resize_to_the_last_reply_counts_if_the_pod_spec_has_it() {
    let mut node = node_with_one_container();
    for step in [Step::Resize { container: 0, size: 2 }, Step::PodObjects] {
        node.take(&step);
    }
    node.calm_down();
    expect_limit_and_no_drift(&mut node, 64);
}

fn overwrite_and_send_event(node: &mut Node) {
    node.take(&Step::Overwrite(0, 2));
    node.take(&Step::Event(0, Fate::Once));
}

#[test]
fn a_stop_waits_until_a_write_that_has_been_read_is_reported() {
    let mut node = node_with_one_container();
    overwrite_and_send_event(&mut node);
    assert!(!start::try_to_stop_workers(&node.engine, Time::MAX));
    node.work(1000, None);
    assert!(start::try_to_stop_workers(&node.engine, Time::MAX));
    let events = node.engine.update(|state, _| state.journal.take_events());
    let is_named = |detail: &Detail| matches!(detail, Detail::Drift { writer: Some(_), .. });
    assert!(events.iter().any(|event| is_named(&event.detail)), "{events:?}");
}

#[test]
fn a_stop_does_not_wait_past_its_deadline() {
    let mut node = node_with_one_container();
    overwrite_and_send_event(&mut node);
    assert!(start::try_to_stop_workers(&node.engine, node.engine.clock().now()));
}

#[test]
fn a_worker_that_wakes_after_the_stop_leaves_the_events_to_the_next_agent() {
    let mut node = node_with_one_container();
    assert!(start::try_to_stop_workers(&node.engine, Time::MAX));
    overwrite_and_send_event(&mut node);
    node.work(1, None);
    assert_eq!(node.kernel.ring().ready.len(), 1);
}

#[track_caller]
fn expect_limit_and_no_drift(node: &mut Node, mebibytes: u64) {
    node.work(1000, None);
    assert_eq!(node.read("kubepods/podu0/c1")[1], (mebibytes << 20).to_string());
    let events = node.engine.update(|state, _| state.journal.take_events());
    assert!(!events.iter().any(|event| matches!(event.detail, Detail::Drift { .. })), "{events:?}");
}

#[test]
fn a_write_just_before_a_crash_is_neither_a_resize_nor_drift() {
    let with_share = |percent: &str| POLICY.replace("50%", percent);
    let without_limit = POLICY.replace("memory: {max: 50%}, ", "");
    for (unstored, last, mebibytes) in [
        (&["25%"][..], &*without_limit, 256),
        (&["25%"], POLICY, 128),
        (&["25%", "75%"], &without_limit, 256),
    ] {
        let mut node = node_with_one_container();
        for policy in unstored.iter().map(|percent| with_share(percent)) {
            policies::load_files(&node.engine, vec![Loaded::parse("p", policy.as_bytes())]);
            node.work(1000, None);
            node.restart(&policy, false);
        }
        node.restart(last, false);
        expect_limit_and_no_drift(&mut node, mebibytes);
    }
}

#[test]
fn a_crash_at_any_point_of_a_reconcile_is_neither_a_resize_nor_drift() {
    for pause in 0..6 {
        let mut node = node_with_one_container();
        let quarter = POLICY.replace("50%", "25%");
        policies::load_files(&node.engine, vec![Loaded::parse("p", quarter.as_bytes())]);
        assert!(!node.work(1000, Some((pause, &Step::Crash))), "there is no pause {pause}");
        node.restart(POLICY, false);
        expect_limit_and_no_drift(&mut node, 128);
    }
}

#[test]
fn a_write_is_dropped_if_an_update_arrives_while_it_waits_for_the_disk() {
    const BEFORE_THE_COMMIT: usize = 2;
    let mut node = node_with_one_container();
    let quarter = POLICY.replace("50%", "25%");
    policies::load_files(&node.engine, vec![Loaded::parse("p", quarter.as_bytes())]);
    node.take(&Step::Resize { container: 0, size: 8 });
    // The second job is the container's.
    node.work(2, Some((BEFORE_THE_COMMIT, &Step::Hook(0, Fate::Once))));
    assert_eq!(node.read("kubepods/podu0/c1")[1], (512 << 20).to_string());
    node.calm_down();
    assert_eq!(node.read("kubepods/podu0/c1")[1], (128 << 20).to_string());
}

#[test]
fn a_reload_that_finds_the_machine_changed_has_every_cgroup_read_again() {
    let mut node = node_with_one_container();
    node.engine.update(|state, _| {
        let mut machine = (**state.context.node()).clone();
        machine.has_swap = !machine.has_swap;
        state.context.set_node(machine);
    });
    // The agent never gets this write's event.
    node.take(&Step::Overwrite(0, 2));
    policies::load_files(&node.engine, vec![Loaded::parse("p", POLICY.as_bytes())]);
    node.work(1000, None);
    assert_eq!(node.read("kubepods/podu0/c1")[2], "64");
}
