//! What each container uses, for `cgwarden top`. It is only read when someone asks.

use cgwarden_model::setting::{File, Limit, Value, v1};
use cgwarden_proto::admin::{Container, Usage, UsageResponse};

use super::view;
use crate::{
    cgroup::{ManagedDir, Tree},
    engine::Engine,
};

pub fn measure(engine: &Engine) -> UsageResponse {
    let listed = engine.read_each(|state, id| {
        Some((
            view::container(state, id)?,
            state.locations.dirs(id).to_vec(),
            state.ledger.cgroup(id)?.drifts,
        ))
    });
    let read =
        |(container, dirs, drifts): (_, Vec<_>, _)| read(engine.tree(), container, &dirs, drifts);
    let containers = listed.into_iter().filter_map(read).collect();
    let microseconds = engine.clock().now().as_micros().try_into().unwrap_or(u64::MAX);
    UsageResponse { containers, microseconds }
}

fn read(tree: &Tree, container: Container, dirs: &[ManagedDir], drifts: u64) -> Option<Usage> {
    let dir = dirs.first()?;
    let tree = tree.caching(dir);
    let value = |file: File| tree.value(dir, &file.into());
    let bandwidth = value(File::CpuMax)
        .as_ref()
        .and_then(Value::bandwidth)
        .unwrap_or_else(|| v1::bandwidth(value));
    let memory = [File::MemoryMax, File::MemoryLimit].into_iter().find_map(|file| {
        let used =
            tree.usage(dir, file)?.saturating_sub(tree.inactive_cache(dir, file).unwrap_or(0));
        Some((used, value(file).as_ref().and_then(Value::limit).and_then(Limit::amount)))
    });
    let (cpu_microseconds, periods, throttled_periods) = tree.cpu_time(dir);
    let [cpu_pressure, memory_pressure, io_pressure] = tree.pressure(dir);
    Some(Usage {
        container: Some(container),
        cpu_microseconds,
        cpu_limit_millis: bandwidth.quota_per(1000).amount(),
        periods,
        throttled_periods,
        memory_bytes: memory.map(|(used, _)| used),
        memory_limit_bytes: memory.and_then(|(_, limit)| limit),
        swap_bytes: tree.swap(dir),
        cpu_pressure,
        memory_pressure,
        io_pressure,
        drifts,
        oom_kills: tree.oom_kills(dir).map_or(0, |(kills, _)| kills),
    })
}
