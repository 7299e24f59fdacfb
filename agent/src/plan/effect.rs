//! The effect that a value has under the values of its ancestors.

use cgwarden_model::{
    identity::{PodUid, TierPath},
    setting::{Curve, File, Key, Limit, Node, State, Status, Value},
};

use super::{context::PlanContext, decision::Decision, observed::Observed};

/// Whether an ancestor can keep a value of this file from having its effect.
pub fn depends_on_ancestors(file: File, node: &Node) -> bool {
    match file {
        // On v1 the kernel refuses these instead.
        File::Cpus | File::Mems => !node.is_v1(file),
        File::CpuIdle
        | File::CpuBurst
        | File::CfsBurst
        | File::UclampMin
        | File::UclampMax
        | File::CpuMax
        | File::PidsMax
        | File::IoMax
        | File::MiscMax
        | File::RdmaMax => true,
        _ => file.holds_bytes(),
    }
}

/// Returns the value that is in effect. `ancestors` are listed from the nearest up.
pub fn effective(value: &Value, ancestors: &[(String, Value)]) -> Value {
    if let Value::Ids(_) = value {
        // A set that is empty, or shares nothing with its parent's, stands for the parent's whole set.
        let sets =
            ancestors.iter().rev().map(|(_, value)| value).chain([value]).filter_map(Value::ids);
        let narrowed = sets.filter(|set| !set.is_empty()).cloned().reduce(|outer, inner| {
            Some(outer.intersection(&inner)).filter(|shared| !shared.is_empty()).unwrap_or(outer)
        });
        return Value::Ids(narrowed.unwrap_or_default());
    }
    ancestors.iter().fold(value.clone(), |own, (_, above)| match (&own, above) {
        (Value::Limit(own), Value::Limit(above)) => Value::Limit(*own.min(above)),
        (Value::Bandwidth(inner), Value::Bandwidth(outer)) if outer.rate() < inner.rate() => {
            above.clone()
        }
        (Value::Fields(own), Value::Fields(above)) => {
            Value::Fields(own.iter().zip(above).map(|(own, above)| *own.min(above)).collect())
        }
        _ => own,
    })
}

/// Returns the status that a decision's value is going to have once it is written.
pub fn expected_status(
    Decision { target, .. }: &Decision,
    observed: &Observed,
    context: PlanContext<'_>,
) -> Status {
    let with_ancestors = target.value.as_ref().zip(observed.ancestors.get(&target.key));
    let capped = with_ancestors
        .and_then(|(value, ancestors)| shortfall(&target.key, value, ancestors, context));
    capped
        .or_else(|| target.shortfall.clone())
        .map_or(State::Enforced.into(), |why| State::Ineffective.because(why))
}

/// Returns why a value that is written does not have its full effect.
pub(super) fn shortfall(
    key: &Key,
    value: &Value,
    ancestors: &[(String, Value)],
    PlanContext { node, mode, .. }: PlanContext<'_>,
) -> Option<String> {
    if matches!(key.file, File::SwapMax | File::SwapHigh)
        && *value != Value::number(0)
        && !node.has_swap
    {
        return Some("this node has no swap".into());
    }
    // A claim for no limit on this cgroup is met, whatever limits its ancestors have.
    let is_floor = matches!(key.file, File::MemoryMin | File::MemoryLow | File::UclampMin);
    let unlimited = value.limit() == Some(Limit::Max) && !is_floor
        || value.bandwidth().is_some_and(|b| b.rate() == Limit::Max);
    if unlimited || value.ids().is_some_and(cgwarden_model::setting::IdSet::is_empty) {
        return None;
    }
    let cuts = |ancestor: &&(String, Value)| {
        let result = effective(value, std::slice::from_ref(*ancestor));
        match (value, &result) {
            (Value::Fields(own), Value::Fields(left)) => {
                own.iter().zip(left).any(|(own, left)| *own != Limit::Max && left < own)
            }
            _ => !key.file.is_met(&result, value, node.page_size),
        }
    };
    let (directory, above) = ancestors.iter().find(cuts)?;
    let above = key.print(above, Curve::default());
    let is_pod = PodUid::of_directory(directory).is_some();
    Some(match key.file {
        File::UclampMin => format!("every ancestor needs it too, and /{directory} has {above}"),
        File::CpuIdle => {
            "it only counts inside its pod; with withPod: true the pod is idle if all of its containers are".into()
        }
        File::CpuBurst | File::CfsBurst => {
            format!("the quota and burst of /{directory} only leave room for {above}")
        }
        File::MemoryMin | File::MemoryLow => {
            let is_tier = TierPath::new(directory).is_some();
            let advice = if is_tier && !mode.writes_tiers { "; --tiers sets it there" } else { "" };
            format!("protection needs every ancestor to have it, and /{directory} has {above}{advice}")
        }
        file if is_pod && file.is_limit() => {
            format!("/{directory} caps it at {above}; withPod: true raises the pod's limit, unless a claim on the pod sets it")
        }
        _ => format!("/{directory} caps it at {above}"),
    })
}

#[cfg(test)]
mod tests {
    use cgwarden_model::setting::Units;

    use super::*;
    use crate::{claims::NodeContext, clock::Time};

    /// No guest kernel is built with utilization clamping.
    #[test]
    fn a_least_utilization_has_no_effect_under_a_parent_without_one() {
        let value = |text| File::UclampMin.parse(text, Units::Kernel).unwrap().remove(0).1;
        let under = |parent| {
            let ancestors = [("pod".to_owned(), value(parent))];
            let context = NodeContext::example(Node::example_v2(), &[]);
            let context = context.plan_context(Curve::Linear, Time::ZERO);
            shortfall(&File::UclampMin.into(), &value("20"), &ancestors, context)
        };
        assert!(under("0.00").unwrap().starts_with("every ancestor needs it too, and /pod has 0"));
        assert_eq!([under("20.00"), under("max")], [None, None]);
    }
}
