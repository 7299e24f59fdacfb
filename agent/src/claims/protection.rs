//! Keeps a container's `memory.min` well below its limit.
//!
//! A container's usage hits its pod's limit first, and the kernel then reclaims nothing that
//! `memory.min` covers. With no room left it kills, even if all of that memory is page cache.
//! `memory.low` gives way before that, so it takes the rest of the claim. For the same reason the
//! kernel stalls a container whose `memory.min` reaches its `memory.high`.

use cgwarden_model::{
    policy::{Declared, MAX_MEMORY_MIN_PERCENT, Manager, PodSpec},
    setting::{File, Limit, Quantity, Settings, State, Value},
};

use crate::ledger::{Container, Desired, DesiredSettings, Unmet, Winner};

/// `memory.min` may be this share of a `memory.high` on the same cgroup or above it.
const MAX_PERCENT_OF_HIGH: u64 = 90;

/// Returns the least `memory.high` that a pod with these containers can have without a stall.
pub(super) fn least_high(containers: &[&Container]) -> Limit {
    let min =
        |one: &&Container| one.cgroup.desired().get(&File::MemoryMin.into())?.value()?.limit();
    containers
        .iter()
        .filter_map(min)
        .fold(Limit::At(0), Limit::plus)
        .scale(100, MAX_PERCENT_OF_HIGH)
}

/// Returns a container's part of a pod-level memory limit, in proportion to the containers' own
/// limits. Those can add up to more than the pod's.
pub(super) fn share_of_pod_limit(spec: Option<&PodSpec>, name: &str) -> Option<Limit> {
    let (spec, of_pod) = (spec?, spec?.limits.memory?);
    let limit = |container: &Declared| container.limits.memory.unwrap_or(of_pod);
    let lasting = spec.containers.iter().filter(|container| !container.is_init);
    let all = lasting.map(limit).fold(0, u64::saturating_add);
    Some(Limit::new(of_pod).scale(limit(spec.container(name)?), all))
}

/// Caps the claim on `memory.min`. Returns the uncapped claim if the cap has changed it.
pub(super) fn cap(
    all: &mut DesiredSettings,
    requested: &Settings,
    share_of_pod_limit: Option<Limit>,
    page_size: u64,
) -> Option<Desired> {
    // Every hook comes through here, and few containers have a `memory.min`.
    if !all.contains_key(&File::MemoryMin.into()) {
        return None;
    }
    let max = File::MemoryMax.into();
    let limits = [all.get(&max).and_then(Desired::value), requested.get(&max)];
    let limit = limits
        .into_iter()
        .flatten()
        .filter_map(Value::limit)
        .chain(share_of_pod_limit)
        .min()
        .unwrap_or(Limit::Max);
    let high = all.get(&File::MemoryHigh.into()).and_then(|high| high.value()?.limit());
    let below_high = high.unwrap_or(Limit::Max).scale(MAX_PERCENT_OF_HIGH, 100);
    let most =
        limit.scale(MAX_MEMORY_MIN_PERCENT, 100).min(below_high).floor(page_size).amount()?;
    let min = all.get_mut(&File::MemoryMin.into())?;
    let exceeds = |value: &Value| value.limit() > Some(Limit::At(most));
    let uncapped = min.clone();

    let mut rest = Desired::default();
    if let Some(winner) = &mut min.winner
        && winner.manager != Manager::Runtime
        && exceeds(&winner.value)
    {
        let value = std::mem::replace(&mut winner.value, Value::number(most));
        rest.winner = Some(Winner { value, note: None, ..winner.clone() });
        winner.note = Some(format!(
            "it is capped at {}, because a memory.min close to a limit gets the container OOM-killed or stalled; memory.low has the rest",
            Quantity::show_bytes(most)
        ));
        for (_, listed) in min.stack.iter_mut().filter(|(manager, _)| *manager == winner.manager) {
            *listed = Some(winner.value.clone());
        }
    }
    if let Some(unmet) = &mut min.unmet
        && unmet.status.state == State::Audit
        && unmet.value.as_ref().is_some_and(exceeds)
    {
        rest.unmet = Some(unmet.clone());
        unmet.value = Some(Value::number(most));
    }
    if rest == Desired::default() {
        return None;
    }
    raise_low(all.entry(File::MemoryLow.into()).or_default(), rest);
    Some(uncapped)
}

fn raise_low(low: &mut Desired, rest: Desired) {
    let in_force = low.value().and_then(Value::limit);
    if let Some(winner) = rest.winner.filter(|winner| winner.value.limit() > in_force) {
        low.stack.retain(|(manager, _)| *manager != winner.manager);
        low.stack.insert(0, (winner.manager.clone(), Some(winner.value.clone())));
        low.winner = Some(winner);
    }
    let audited = |unmet: &Unmet| unmet.value.as_ref().and_then(Value::limit);
    let coming = low.unmet.as_deref().and_then(audited).max(in_force);
    if let Some(unmet) = rest.unmet.filter(|unmet| audited(unmet) > coming) {
        low.unmet = Some(unmet);
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::policy::Amounts;

    use super::*;

    #[test]
    fn the_shares_of_a_pod_level_limit_add_up_to_it() {
        let amounts = |memory| Amounts { memory, ..Amounts::default() };
        for (limits, shares) in [
            ([None, None], [30, 30]),
            ([Some(60), None], [30, 30]),
            ([Some(60), Some(30)], [40, 20]),
        ] {
            let declare = |(name, limit): (&str, _)| Declared {
                name: name.into(),
                limits: amounts(limit),
                ..Declared::default()
            };
            let containers = ["a", "b"].into_iter().zip(limits).map(declare).collect();
            let spec = PodSpec { containers, limits: amounts(Some(60)), ..PodSpec::default() };
            assert_eq!(
                ["a", "b"].map(|name| share_of_pod_limit(Some(&spec), name).unwrap()),
                shares.map(Limit::At)
            );
        }
    }
}
