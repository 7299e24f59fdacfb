//! A container's claim against its pod's limit.

use cgwarden_model::setting::{File, Key, Limit, Quantity, Value, v1};

use super::{Denial, Shared, core::Core};
use crate::ledger::{Container, Hold, Operators, Pod, amount_of};

impl Shared {
    /// A limit above the pod's would have no effect, so it is refused unless it lifts that too.
    pub(super) fn fit_in_pod(
        &self,
        core: &Core,
        (pod, container): (&Pod, Option<&Container>),
        hold: &mut Hold,
        with_pod: bool,
        operators: &mut Operators,
    ) -> Result<(), Denial> {
        let key = &hold.key;
        let is_limit = matches!(
            key.file,
            File::CpuMax | File::MemoryMax | File::SwapMax | File::PidsMax | File::HugetlbMax(_)
        );
        // On v1 a pod's swap is not a limit of its own.
        if !is_limit || key.file == File::SwapMax && core.world.node.is_v1(key.file) {
            return Ok(());
        }
        let kept = operators.pod_limits.get(key).filter(|_| operators.lifts(key)).cloned();
        let Some(limit) = kept.or_else(|| self.pod_limit(core, pod, key)) else { return Ok(()) };
        let (asked, room) = (amount_of(Some(&hold.value)), amount_of(Some(&limit)));
        let given = amount_of(container.and_then(|container| container.runtime.claims.get(key)));
        if with_pod && room != Limit::Max {
            // What the container gains is added, so that the others in the pod keep their share.
            hold.lift = asked.minus(given.min(room));
            operators.pod_limits.insert(key.clone(), limit);
        } else if asked > room {
            let show = |amount: Limit| match amount {
                Limit::At(quota) if key.file == File::CpuMax => format!("{}m", quota / 100),
                Limit::At(bytes) if key.file.holds_bytes() => Quantity::show_bytes(bytes),
                other => other.to_string(),
            };
            return Err(Denial::Refused(format!(
                "{key}: {} is above the pod's {}; --with-pod lifts that too",
                show(asked),
                show(room)
            )));
        }
        Ok(())
    }

    /// What the pod has, or is going back to, without any lift.
    fn pod_limit(&self, core: &Core, pod: &Pod, key: &Key) -> Option<Value> {
        let read = |file: File| {
            let key = key.in_file(file);
            let claimed = pod
                .unit
                .wanted
                .get(&key)
                .and_then(|want| want.claim.as_ref())
                .map(|claim| &claim.value);
            let value = claimed
                .or(pod.unit.baselines.get(&key))
                .cloned()
                .or_else(|| self.tree.value(pod.path.as_ref()?.as_str(), &key))?;
            // On v1 a claimed quota keeps its period with it.
            Some(
                value
                    .bandwidth()
                    .filter(|_| file == File::CfsQuota)
                    .and_then(|given| given.quota)
                    .map_or(value, Value::Limit),
            )
        };
        let parts = v1::files(key.file, &core.world.node)
            .into_iter()
            .flat_map(|file| v1::to_v2(&key.in_file(file), read));
        parts
            .filter(|(lifted, _)| lifted == key)
            .map(|(_, value)| value)
            .reduce(|whole, part| whole.or(&part))
    }
}
