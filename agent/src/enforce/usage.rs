//! What each container uses. It is only read when someone asks.

use cgwarden_model::{
    identity::ManagedId,
    setting::{File, Limit, Value, v1},
};
use cgwarden_proto::admin::{Usage, UsageResponse};

use super::{Engine, now};

impl Engine {
    pub fn usage(&self) -> UsageResponse {
        let listed: Vec<_> = {
            let core = self.0.lock();
            let list = |id: &ManagedId| {
                Some((core.view(id)?, core.levels(id).to_vec(), core.ledger.unit(id)?.drifts))
            };
            core.ledger.unit_ids().iter().filter_map(list).collect()
        };

        let read = |(container, levels, drifts): (_, Vec<String>, u64)| {
            let directory = levels.first()?;
            let tree = self.0.tree.near(directory);
            let value = |file: File| tree.value(directory, &file.into());
            let amount = |file| value(file).as_ref().and_then(Value::limit);
            let bandwidth = value(File::CpuMax)
                .as_ref()
                .and_then(Value::bandwidth)
                .unwrap_or_else(|| v1::bandwidth(value));
            let memory = [File::MemoryMax, File::MemoryLimit].into_iter().find_map(|file| {
                let used = tree
                    .usage(directory, file)?
                    .saturating_sub(tree.inactive_cache(directory, file).unwrap_or(0));
                Some((used, amount(file).and_then(Limit::amount)))
            });
            let (cpu_microseconds, periods, throttled_periods) = tree.cpu_time(directory);
            let [cpu_pressure, memory_pressure, io_pressure] = tree.pressure(directory);
            Some(Usage {
                container: Some(container),
                cpu_microseconds,
                cpu_limit_millis: bandwidth.quota_per(1000).amount(),
                periods,
                throttled_periods,
                memory_bytes: memory.map(|(used, _)| used),
                memory_limit_bytes: memory.and_then(|(_, limit)| limit),
                swap_bytes: tree.swap(directory),
                cpu_pressure,
                memory_pressure,
                io_pressure,
                drifts,
                oom_kills: tree.oom_kills(&levels).unwrap_or(0),
            })
        };
        let containers = listed.into_iter().filter_map(read).collect();
        UsageResponse { containers, microseconds: now().as_micros().try_into().unwrap_or(u64::MAX) }
    }
}
