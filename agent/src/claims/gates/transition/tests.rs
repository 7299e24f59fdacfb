use cgwarden_model::{
    identity::{ContainerId, ManagedId},
    policy::{Amounts, Declared, PodSpec},
    setting::{File, Limit, Node, Resources, Value},
};

use super::*;
use crate::{
    claims::{NodeOptions, gates, resolve},
    ledger::{Container, PodInfo, RuntimeValues},
    plan::Mode,
    store,
};

const SETTLE: Duration = Duration::from_secs(10);

/// One pod with a running container of 1000 pages.
struct Case {
    ledger: Ledger,
    context: NodeContext,
    uid: PodUid,
    now: Time,
}

fn gated(high: &str) -> String {
    format!("transitionRules: [careful], container: {{memory: {{high: {high}}}}}")
}

impl Case {
    fn new(spec: Option<&str>) -> Self {
        let (uid, mut ledger) = (PodUid::new("u").unwrap(), Ledger::default());
        ledger.learn_pod(&PodInfo::example(), Time::ZERO);
        let mut case = Self {
            ledger,
            context: NodeContext::example(Node::example_v2(), spec.as_slice()),
            uid,
            now: Time::ZERO,
        };
        case.start("a");
        case
    }

    fn start(&mut self, id: &str) {
        let (id, mut runtime) = (ContainerId::new(id).unwrap(), RuntimeValues::default());
        runtime.absorb(&Resources { memory: 1000 << 12, ..Resources::default() });
        self.ledger.add_container(Container::new(
            id.clone(),
            self.uid.clone(),
            id.to_string(),
            runtime,
            self.now,
        ));
        self.resolve();
        self.ledger.edit_container(&id).unwrap().has_had_dir = true;
    }

    /// Also has the kernel take every value.
    fn resolve(&mut self) {
        for id in self.ledger.ids_in_pod(&self.uid) {
            resolve(&mut self.ledger, &self.context, &id, "", self.now);
            let mut cgroup = self.ledger.edit_cgroup(&id).unwrap();
            for key in cgroup.keys() {
                cgroup.setting_mut(&key).status = State::Enforced.into();
            }
        }
    }

    fn edit(&mut self, spec: Option<&str>) {
        let next = NodeContext::example(Node::example_v2(), spec.as_slice());
        gates::approve_before_gating(&mut self.ledger, &self.context, next.catalog());
        self.context = next;
        self.resolve();
    }

    fn step(&mut self) -> Option<RolloutStep> {
        advance(&mut self.ledger, &self.context, &self.uid, self.now, SETTLE).pop()
    }

    fn phase(&mut self) -> Option<Phase> {
        self.step().map(|step| step.phase)
    }

    fn pass(&mut self) {
        let step = self.step().unwrap();
        pass_check(&mut self.ledger, &self.context, &self.uid, &step);
        self.resolve();
    }

    /// The Pod spec becomes known.
    fn declare(&mut self, readiness_gate: Option<bool>) {
        let requests = Amounts { memory: Some(100 << 12), ..Amounts::default() };
        let containers = vec![Declared { name: "a".into(), requests, ..Declared::default() }];
        self.ledger.edit_pod(&self.uid).unwrap().spec =
            Some(PodSpec { containers, readiness_gate, ..PodSpec::default() });
        self.resolve();
    }

    fn fail(&mut self) {
        self.ledger.edit_pod(&self.uid).unwrap().transitions.get_mut("p0").unwrap().has_failed =
            true;
    }

    /// In pages.
    fn high(&self, id: &str) -> Option<u64> {
        let cgroup = self.ledger.cgroup(&ManagedId::Container(ContainerId::new(id).unwrap()))?;
        let claim = cgroup.desired().get(&File::MemoryHigh.into())?.winner.as_ref()?;
        Value::limit(&claim.value).and_then(Limit::amount).map(|bytes| bytes >> 12)
    }
}

#[test]
fn a_change_waits_on_a_running_container_and_not_on_a_new_one() {
    let mut case = Case::new(Some(&gated("50%")));
    assert_eq!((case.high("a"), case.phase()), (Some(500), None));
    case.edit(Some(&gated("80%")));
    case.start("b");
    assert_eq!(
        (case.high("a"), case.high("b"), case.phase()),
        (Some(500), Some(800), Some(Phase::PreCheck))
    );

    case.pass();
    assert_eq!((case.high("a"), case.phase()), (Some(800), Some(Phase::Settle(SETTLE))));
    case.now += SETTLE;
    assert_eq!(case.phase(), Some(Phase::PostCheck));
    case.pass();
    assert_eq!(case.phase(), None);
}

#[test]
fn a_resize_and_an_edit_that_changes_no_value_need_no_gate() {
    let mut case = Case::new(Some(&gated("50%")));
    let container = case.ledger.edit_container(&ContainerId::new("a").unwrap()).unwrap();
    container.runtime.absorb(&Resources { memory: 2000 << 12, ..Resources::default() });
    case.edit(Some(&format!("priority: 3, {}", gated("50%"))));
    assert_eq!((case.high("a"), case.phase()), (Some(1000), None));
}

#[test]
fn rules_that_come_with_a_change_gate_it_and_rules_that_go_do_not() {
    let mut case = Case::new(Some("container: {memory: {high: 50%}}"));
    case.edit(Some(&gated("80%")));
    assert_eq!((case.high("a"), case.phase()), (Some(500), Some(Phase::PreCheck)));
    case.edit(Some("container: {memory: {high: 70%}}"));
    assert_eq!((case.high("a"), case.phase()), (Some(700), None));
}

#[test]
fn a_deletion_goes_by_the_rules_that_the_policy_had() {
    let mut case = Case::new(Some(&gated("50%")));
    case.edit(None);
    for phase in [Phase::PreCheck, Phase::PostCheck] {
        case.step();
        case.now += SETTLE;
        let step = case.step().unwrap();
        assert!(
            step.phase == phase && step.is_removal && step.gates.contains("careful"),
            "{step:?}"
        );
        case.pass();
        assert_eq!(case.high("a"), None);
    }
    assert_eq!(case.phase(), None);
}

#[test]
fn a_failure_outlasts_a_restart_and_a_harmless_edit_and_ends_with_a_revert() {
    for (first, again) in [(None, None), (Some(gated("50%")), Some(gated("2000Ki")))] {
        let mut case = Case::new(first.as_deref());
        case.edit(Some(&gated("10%")));
        case.pass();
        case.fail();

        case.ledger = store::as_after_restart(&case.ledger);
        case.edit(Some(&format!("priority: 3, {}", gated("10%"))));
        assert_eq!((case.high("a"), case.phase()), (Some(100), Some(Phase::Failed)));

        case.edit(again.as_deref());
        assert_eq!((case.high("a"), case.phase()), (first.map(|_| 500), Some(Phase::Reverted)));
        assert_eq!(case.phase(), None);
    }
}

#[test]
fn a_second_try_goes_through_the_gate_and_keeps_the_way_back() {
    let mut case = Case::new(Some(&gated("50%")));
    case.edit(Some(&gated("10%")));
    case.pass();
    case.fail();
    case.edit(Some(&gated("20%")));
    assert_eq!((case.high("a"), case.phase()), (Some(100), Some(Phase::PreCheck)));
    case.pass();
    assert_eq!((case.high("a"), case.phase()), (Some(200), Some(Phase::Settle(SETTLE))));
    case.edit(Some(&gated("50%")));
    assert_eq!((case.high("a"), case.phase()), (Some(500), Some(Phase::Reverted)));
}

#[test]
fn a_deletion_in_the_middle_of_a_first_gated_change_is_gated() {
    let mut case = Case::new(Some("container: {memory: {high: 50%}}"));
    case.edit(Some(&gated("80%")));
    case.edit(None);
    assert_eq!(
        (case.high("a"), case.step().unwrap().gates),
        (Some(500), ["careful".into()].into())
    );
}

#[test]
fn a_version_that_cannot_be_resolved_yet_is_gated_once_it_can() {
    let mut case = Case::new(None);
    case.edit(Some(&gated("100% of request")));
    let desired = &case.ledger.container("a").unwrap().cgroup.desired()[&File::MemoryHigh.into()];
    assert_eq!(desired.unmet.as_ref().unwrap().status.state, State::Unresolved);
    assert_eq!(case.phase(), None);
    case.declare(None);
    assert_eq!((case.high("a"), case.phase()), (None, Some(Phase::PreCheck)));
}

#[test]
fn the_first_check_neither_waits_for_a_change_nor_is_replaced_by_one() {
    let mut case = Case::new(Some(&gated("50%")));
    case.declare(Some(false));
    case.edit(Some(&gated("80%")));
    let steps = advance(&mut case.ledger, &case.context, &case.uid, case.now, SETTLE);
    assert_eq!(
        steps.iter().map(|step| step.phase.name()).collect::<Vec<_>>(),
        ["precheck", "postcheck"]
    );
    pass_check(&mut case.ledger, &case.context, &case.uid, &steps[0]);
    case.resolve();
    case.step();
    case.now += SETTLE;
    for deserves in [false, true] {
        case.pass();
        assert_eq!(case.ledger.pod(&case.uid).unwrap().deserves_readiness(), Some(deserves));
    }
}

#[test]
fn the_devices_of_an_approved_version_stay_known() {
    let mut case = Case::new(Some(
        "transitionRules: [careful], container: {memory: {high: 50%}, io: [{device: /a, rbps: 9}]}",
    ));
    case.edit(None);
    assert!(gates::devices_of_old_versions(&case.ledger).any(|device| device == "/a"));
}

#[test]
fn what_was_only_audited_is_not_approved() {
    let mut case = Case::new(None);
    let audit =
        NodeOptions { mode: Mode { audit: true, ..Mode::default() }, ..NodeOptions::default() };
    case.context = NodeContext::example_with(audit, Node::example_v2(), &[&gated("50%")]);
    case.resolve();
    assert_eq!(case.phase(), None);
    case.edit(Some(&gated("50%")));
    assert_eq!((case.high("a"), case.phase()), (None, Some(Phase::PreCheck)));
}
