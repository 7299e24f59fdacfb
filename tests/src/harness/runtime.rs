//! Imitates how the hook proxy merges a reply, and what systemd and runc then write.

use super::{Cgroup, Files, Resources, files, is_v2};

/// How a container runtime behaves.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    /// The text before the id in a directory's name, under the systemd driver and under cgroupfs.
    pub prefixes: (&'static str, &'static str),
    /// Whether the processes are in a child cgroup, as with crun.
    pub nests: bool,
    /// The name of that child.
    pub subgroup: &'static str,
    /// Converts CPU shares to a v2 weight.
    pub weight: fn(i64) -> i64,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            prefixes: ("cri-containerd-", ""),
            nests: false,
            subgroup: "container",
            weight: |shares| 1 + (shares - 2) * 9999 / 262_142,
        }
    }
}

impl Runtime {
    /// Writes the resources as runc does. Huge pages are skipped, as containerd does by default.
    pub fn apply(self, cgroup: &Cgroup, resources: &Resources) {
        let Files { weight, quota, memory, swap, max, .. } = files();
        let limit = |amount: i64| if amount < 0 { max.to_owned() } else { amount.to_string() };
        let (bytes, period) = (resources.memory_limit_in_bytes, resources.cpu_period);
        let total = if resources.memory_swap_limit_in_bytes == 0 {
            bytes
        } else {
            resources.memory_swap_limit_in_bytes
        };
        assert!(
            total >= bytes || total < 0,
            "runc refuses memory plus swap of {total} with a limit of {bytes}"
        );
        if bytes != 0 && is_v2() {
            cgroup.write(swap, limit(if total < 0 { total } else { total - bytes }));
            cgroup.write(memory, limit(bytes));
        } else if bytes != 0 {
            in_either_order(cgroup, (memory, limit(bytes)), (swap, limit(total)));
        }
        if resources.cpu_shares > 0 {
            cgroup.write(
                weight,
                if is_v2() { (self.weight)(resources.cpu_shares) } else { resources.cpu_shares },
            );
        }
        let time = limit(if resources.cpu_quota == 0 { -1 } else { resources.cpu_quota });
        if period > 0 && is_v2() {
            cgroup.write(quota, format!("{time} {period}"));
        } else if period > 0 {
            in_either_order(cgroup, ("cpu.cfs_period_us", period.to_string()), (quota, time));
        }
        for (file, ids) in
            [("cpuset.cpus", &resources.cpuset_cpus), ("cpuset.mems", &resources.cpuset_mems)]
        {
            if !ids.is_empty() {
                cgroup.write(file, ids);
            }
        }
        assert!(is_v2() || resources.unified.is_empty(), "runc refuses unified keys on v1");
        for (file, lines) in &resources.unified {
            lines.lines().for_each(|line| cgroup.write(file, line));
        }
    }

    /// Writes a default to each file whose unit property is unset, as systemd does.
    pub fn write_systemd_defaults(cgroup: &Cgroup, is_new: bool) {
        let unset = [
            ("memory.min", "0"),
            ("memory.low", "0"),
            ("memory.high", "max"),
            ("memory.swap.max", "max"),
            ("memory.oom.group", "0"),
        ];
        let new = [("cpu.weight", "100"), ("cpu.max", "max 100000"), ("memory.max", "max")];
        for (file, value) in unset.iter().chain(new.iter().filter(|_| is_new)).filter(|_| is_v2()) {
            cgroup.write(file, value);
        }
        cgroup.write("pids.max", "max");
    }
}

fn in_either_order(cgroup: &Cgroup, first: (&str, String), second: (&str, String)) {
    let refused = cgroup.try_write(first.0, &first.1).is_err();
    cgroup.write(second.0, second.1);
    if refused {
        cgroup.write(first.0, first.1);
    }
}

/// Merges a hook's reply into the proxy's copy of a container's resources.
pub fn merge(cached: &mut Resources, reply: &Resources) {
    overlay(cached, reply);
    cached.oom_score_adj = reply.oom_score_adj;
    cached.cpuset_cpus.clone_from(&reply.cpuset_cpus);
    cached.cpuset_mems.clone_from(&reply.cpuset_mems);
}

/// Copies the fields that an update sets into the proxy's copy of a container's resources.
pub(super) fn overlay(cached: &mut Resources, update: &Resources) {
    for (old, new) in [
        (&mut cached.cpu_period, update.cpu_period),
        (&mut cached.cpu_shares, update.cpu_shares),
        (&mut cached.memory_limit_in_bytes, update.memory_limit_in_bytes),
        (&mut cached.memory_swap_limit_in_bytes, update.memory_swap_limit_in_bytes),
    ] {
        *old = if new > 0 { new } else { *old };
    }
    if update.cpu_quota != 0 {
        cached.cpu_quota = update.cpu_quota;
    }
    if !update.cpuset_cpus.is_empty() {
        cached.cpuset_cpus.clone_from(&update.cpuset_cpus);
    }
    cached.unified.extend(update.unified.clone());
}
