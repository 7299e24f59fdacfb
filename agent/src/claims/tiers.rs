//! The claims on a QoS tier, which protects as much memory as the cgroups in it do together.

use cgwarden_model::{
    identity::Level,
    policy::Manager,
    setting::{BySetting, Key, Limit, Settings, State, Value},
};

use super::{
    context::NodeContext,
    needs::{self, PROTECTION, WithPod},
    rank::Ranked,
};
use crate::ledger::{Desired, DesiredSettings, Need, Needs, Unmet, Winner};

/// `below` holds the needs of the pods and tiers that are directly in the tier.
pub(super) fn rank(context: &NodeContext, below: &[&Needs]) -> Ranked {
    let (mode, mut all) = (context.mode(), DesiredSettings::new());
    if !mode.writes_tiers || mode.restores() {
        return Ranked::default();
    }
    for key in PROTECTION.map(Key::from) {
        let sum = |pick: fn(&Needs) -> &BySetting<Need>| {
            let amounts = below.iter().filter_map(|needs| Some(pick(needs).get(&key)?.amount));
            amounts.reduce(Limit::plus).map(Value::Limit)
        };
        let enforced = sum(|needs| &needs.enforced);
        let audited = sum(|needs| &needs.if_enforced).filter(|sum| enforced.as_ref() != Some(sum));
        if enforced.is_none() && audited.is_none() {
            continue;
        }
        let unmet = |value| {
            let status = State::Audit.because("it is only audited");
            Box::new(Unmet { manager: Manager::Derived, value: Some(value), status })
        };
        let desired = Desired {
            stack: vec![(Manager::Derived, enforced.clone())],
            winner: enforced.map(|value| Winner::new(Manager::Derived, value)),
            audited: audited.iter().map(|value| (Manager::Derived, value.clone())).collect(),
            unmet: audited.map(unmet),
            rival: None,
        };
        all.insert(key, desired);
    }
    let needs = needs::of(&all, Level::Pod, &Settings::new(), &WithPod::default(), context.node());
    Ranked { desired: all, needs, ..Ranked::default() }
}
