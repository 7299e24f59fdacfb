//! Fits the kernel programs to the running kernel, by what its BTF says.

mod types;

use std::{fmt::Display, fs};

use bytemuck::Zeroable;
use cgwarden_common::Parameters;

use self::types::Types;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// Called for each victim. A compiler may have inlined it.
pub(super) const KILL_FUNCTION: &str = "__oom_kill_process";
const VICTIM_HOOK: &str = "btf_trace_mark_victim";
const MEMORY_INDEX: &str = "memory_cgrp_id";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the kernel's BTF from {KERNEL_BTF}: {0}")]
    Unreadable(String),
    #[error("the kernel's BTF has no {0}")]
    Missing(String),
}

/// The parameters that depend on the kernel. `on_v1` is whether the memory controller is.
pub(super) fn parameters(on_v1: bool) -> Result<Parameters, Error> {
    let unreadable = |error: &dyn Display| Error::Unreadable(error.to_string());
    let bytes = fs::read(KERNEL_BTF).map_err(|error| unreadable(&error))?;
    let types = Types::parse(&bytes).map_err(|error| unreadable(&error))?;
    let offset = |name, field| {
        types.offset(name, field).ok_or_else(|| Error::Missing(format!("{name}.{field}")))
    };
    let memory_index = types
        .constant("cgroup_subsys_id", MEMORY_INDEX)
        .ok_or_else(|| Error::Missing(MEMORY_INDEX.into()))?;
    let css_set_memory = offset("css_set", "subsys")? + memory_index * usize::BITS / 8;
    // The tracepoint's argument changed from a pid to a task, and distributions backported that.
    // Before it comes the tracepoint's own data.
    let victim_is_task =
        types.takes_pointer(VICTIM_HOOK, 1).ok_or_else(|| Error::Missing(VICTIM_HOOK.into()))?;
    let sees_kills = types.has_function(KILL_FUNCTION);
    if !victim_is_task && !sees_kills {
        return Err(Error::Missing(format!("function {KILL_FUNCTION}")));
    }
    Ok(Parameters {
        victim_is_task: victim_is_task.into(),
        sees_kills: sees_kills.into(),
        css_set_memory,
        // A cgroup starts with a state of its own that points back at it.
        css_set_home: if on_v1 { css_set_memory } else { offset("css_set", "dfl_cgrp")? },
        cgroup_kn: offset("cgroup", "kn")?,
        cgroup_root: offset("cgroup", "root")?,
        cgroup_root_hierarchy_id: offset("cgroup_root", "hierarchy_id")?,
        css_cgroup: offset("cgroup_subsys_state", "cgroup")?,
        kernfs_node_id: offset("kernfs_node", "id")?,
        kernfs_node_name: offset("kernfs_node", "name")?,
        kernfs_node_parent: offset("kernfs_node", "__parent")
            .or_else(|_| offset("kernfs_node", "parent"))?,
        kernfs_node_priv: offset("kernfs_node", "priv")?,
        kernfs_open_file_kn: offset("kernfs_open_file", "kn")?,
        mem_cgroup_css: offset("mem_cgroup", "css")?,
        oom_control_memcg: offset("oom_control", "memcg")?,
        task_cgroups: offset("task_struct", "cgroups")?,
        task_comm: offset("task_struct", "comm")?,
        task_group_leader: offset("task_struct", "group_leader")?,
        task_real_parent: offset("task_struct", "real_parent")?,
        task_tgid: offset("task_struct", "tgid")?,
        ..Parameters::zeroed()
    })
}
