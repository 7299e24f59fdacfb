//! Facts about this machine.

use std::{fs, path::Path};

use cgwarden_model::{
    identity::PodUid,
    setting::{Controller, Device, IdSet, Node},
};
use procfs::{Current, KernelVersion, Meminfo, process::Process};

use super::{disk, tree::Tree};

/// Reads the machine's CPUs, memory nodes, swap and disks. Device paths are relative to `host_root`.
pub fn read_node<'a>(
    tree: &Tree,
    devices: impl Iterator<Item = &'a String>,
    host_root: &Path,
) -> Node {
    let on_v1 =
        |controller: &Controller| tree.of(*controller).is_none_or(|hierarchy| hierarchy.is_v1);
    let schedulers = disk::schedulers();
    let disks_with = |names: &[&str]| {
        let using = schedulers.iter().filter(|(_, name)| names.contains(&name.as_str()));
        using.map(|(disk, _)| *disk).collect()
    };
    let memory = Meminfo::current().ok();
    Node {
        memory: memory.as_ref().map_or(0, |memory| memory.mem_total),
        v1: Controller::ALL.into_iter().filter(on_v1).collect(),
        page_size: procfs::page_size(),
        cpus: online(tree, "cpuset.cpus.effective", "/sys/devices/system/cpu/online"),
        mems: online(tree, "cpuset.mems.effective", "/sys/devices/system/node/has_memory"),
        children_restrict_cpusets: !on_v1(&Controller::Cpuset)
            && KernelVersion::current().is_ok_and(|own| own < KernelVersion::new(5, 17, 0)),
        has_swap: memory.is_some_and(|memory| memory.swap_total > 0),
        io_cost_disks: io_cost_disks(tree),
        bfq_disks: disks_with(&["bfq"]),
        io_priority_disks: disks_with(&["bfq", "mq-deadline"]),
        disks: devices.map(|device| (device.clone(), disk::resolve(device, host_root))).collect(),
    }
}

fn io_cost_disks(tree: &Tree) -> Vec<Device> {
    let lines = tree.of(Controller::Io).and_then(|io| io.read("", "io.cost.qos").ok());
    let enabled =
        lines.iter().flat_map(|text| text.lines()).filter(|line| line.contains(" enable=1"));
    enabled.filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
}

fn online(tree: &Tree, root_file: &str, system_file: &str) -> IdSet {
    let of_root =
        tree.of(Controller::Cpuset).and_then(|hierarchy| hierarchy.read("", root_file).ok());
    let text = of_root.or_else(|| fs::read_to_string(system_file).ok());
    // A kernel without NUMA lists no nodes, and has node 0.
    text.and_then(|text| text.parse().ok()).unwrap_or_else(|| [0].into_iter().collect())
}

/// Returns the pod that this process runs in. A privileged container sees its real cgroup path.
pub fn own_pod() -> Option<PodUid> {
    Process::myself().ok()?.cgroups().ok()?.0.into_iter().find_map(|membership| {
        let names: Vec<_> = membership.pathname.split('/').map(str::to_owned).collect();
        PodUid::on_path(&names).map(|(uid, _)| uid)
    })
}
