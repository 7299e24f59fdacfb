//! What each container uses, for `cgwarden top`. It is only read when someone asks.

use cgwarden_model::setting::File;
use cgwarden_proto::admin::{Container, Usage, UsageResponse};

use super::view;
use crate::{
    cgroup::{ManagedDir, Tree, counters},
    engine::Engine,
};

pub fn measure(engine: &Engine) -> UsageResponse {
    let listed = engine.read_each(|state, id| {
        let (managed, dirs) = (state.ledger.get(id)?, |id: &_| state.locations.dirs(id).to_vec());
        let (container, drifts) = (view::container(state, id)?, managed.cgroup().drifts);
        Some((container, dirs(id), dirs(&managed.parent()?), drifts))
    });
    let read = |(container, dirs, pod, drifts): (_, Vec<_>, Vec<_>, _)| {
        read(engine.tree(), container, &dirs, pod.first()?, drifts)
    };
    let containers = listed.into_iter().filter_map(read).collect();
    let microseconds = engine.clock().now().as_micros().try_into().unwrap_or(u64::MAX);
    UsageResponse { containers, microseconds }
}

fn read(
    tree: &Tree,
    container: Container,
    dirs: &[ManagedDir],
    pod: &ManagedDir,
    drifts: u64,
) -> Option<Usage> {
    let dir = dirs.first()?;
    let (tree, pod_tree) = (tree.caching(dir), tree.caching(pod));
    let memory = [File::MemoryMax, File::MemoryLimit].into_iter().find_map(|file| {
        let used =
            tree.usage(dir, file)?.saturating_sub(tree.inactive_cache(dir, file).unwrap_or(0));
        Some((used, tree.value(dir, &file.into()).and_then(|limit| limit.limit()?.amount())))
    });
    let (cpu, of_pod) = (counters::cpu_of_container(&tree, dirs), counters::cpu(&pod_tree, pod));
    let [cpu_pressure, memory_pressure, io_pressure] = tree.pressure(dir);
    Some(Usage {
        container: Some(container),
        cpu_microseconds: cpu.used.and_then(|used| used.as_micros().try_into().ok()),
        cpu_limit_millis: tree.bandwidth(dir).quota_per(1000).amount(),
        periods: cpu.periods,
        throttled_periods: cpu.throttled_periods,
        bursts: cpu.bursts,
        pod_cpu_limit_millis: pod_tree.bandwidth(pod).quota_per(1000).amount(),
        pod_periods: of_pod.periods,
        pod_throttled_periods: of_pod.throttled_periods,
        memory_bytes: memory.map(|(used, _)| used),
        memory_limit_bytes: memory.and_then(|(_, limit)| limit),
        memory_peak_bytes: counters::peak_memory(&tree, dir),
        swap_bytes: tree.swap(dir),
        cpu_pressure,
        memory_pressure,
        io_pressure,
        drifts,
        oom_kills: tree.oom_kills(dir).map_or(0, |(kills, _)| kills),
    })
}
