//! Fits the kernel programs to the running kernel, by what its BTF says.

use std::{fs, io::Write, os::fd::AsRawFd};

use btf_rs::{Backend, Btf, Type};
use bytemuck::Zeroable;
use cgwarden_common::Parameters;
use nix::sys::memfd::{MFdFlags, memfd_create};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// Called for each victim. A compiler may have inlined it.
pub(super) const KILL_FUNCTION: &str = "__oom_kill_process";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the kernel's BTF from {KERNEL_BTF}: {0}")]
    Unreadable(String),
    #[error("the kernel's BTF has no {0}")]
    Missing(String),
}

/// The parameters that depend on the kernel. `on_v1` is whether the memory controller is.
pub(super) fn parameters(on_v1: bool) -> Result<Parameters, Error> {
    let btf = Types::open().map_err(|error| Error::Unreadable(error.to_string()))?;
    let memory_index = btf.constant("cgroup_subsys_id", "memory_cgrp_id")?;
    let css_set_memory = btf.offset("css_set", "subsys")? + memory_index * usize::BITS / 8;
    let victim_is_task = btf.victim_is_task()?;
    let sees_kills = btf.named(KILL_FUNCTION).any(|found| matches!(found, Type::Func(_)));
    if !victim_is_task && !sees_kills {
        return Err(Error::Missing(format!("function {KILL_FUNCTION}")));
    }
    Ok(Parameters {
        victim_is_task: victim_is_task.into(),
        sees_kills: sees_kills.into(),
        css_set_memory,
        // A cgroup starts with a state of its own that points back at it.
        css_set_home: if on_v1 { css_set_memory } else { btf.offset("css_set", "dfl_cgrp")? },
        cgroup_kn: btf.offset("cgroup", "kn")?,
        cgroup_root: btf.offset("cgroup", "root")?,
        cgroup_root_hierarchy_id: btf.offset("cgroup_root", "hierarchy_id")?,
        css_cgroup: btf.offset("cgroup_subsys_state", "cgroup")?,
        kernfs_node_id: btf.offset("kernfs_node", "id")?,
        kernfs_node_name: btf.offset("kernfs_node", "name")?,
        kernfs_node_parent: btf
            .offset("kernfs_node", "__parent")
            .or_else(|_| btf.offset("kernfs_node", "parent"))?,
        kernfs_node_priv: btf.offset("kernfs_node", "priv")?,
        kernfs_open_file_kn: btf.offset("kernfs_open_file", "kn")?,
        mem_cgroup_css: btf.offset("mem_cgroup", "css")?,
        oom_control_memcg: btf.offset("oom_control", "memcg")?,
        task_cgroups: btf.offset("task_struct", "cgroups")?,
        task_comm: btf.offset("task_struct", "comm")?,
        task_group_leader: btf.offset("task_struct", "group_leader")?,
        task_real_parent: btf.offset("task_struct", "real_parent")?,
        task_tgid: btf.offset("task_struct", "tgid")?,
        ..Parameters::zeroed()
    })
}

struct Types(Btf);

impl Types {
    /// Mapped, it is far cheaper to open than parsed whole. Before 6.16 only a copy can be mapped.
    fn open() -> Result<Self, Box<dyn std::error::Error>> {
        let mut copy = fs::File::from(memfd_create("btf", MFdFlags::MFD_CLOEXEC)?);
        copy.write_all(&fs::read(KERNEL_BTF)?)?;
        let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
        Ok(Self(Btf::from_file_with_backend(path, Backend::Mmap)?))
    }

    fn named(&self, name: &str) -> impl Iterator<Item = Type> + use<> {
        self.0.resolve_types_by_name(name).unwrap_or_default().into_iter()
    }

    fn offset(&self, name: &str, field: &str) -> Result<u32, Error> {
        let bits = self.named(name).find_map(|found| self.bit_offset(&found, field));
        bits.map(|bits| bits / 8).ok_or_else(|| Error::Missing(format!("{name}.{field}")))
    }

    /// Looks inside unnamed structs and unions too.
    fn bit_offset(&self, within: &Type, field: &str) -> Option<u32> {
        let (Type::Struct(layout) | Type::Union(layout)) = within else { return None };
        layout.members.iter().find_map(|member| {
            match self.0.resolve_name(member).unwrap_or_default().as_str() {
                "" => Some(
                    member.bit_offset()
                        + self.bit_offset(&self.0.resolve_chained_type(member).ok()?, field)?,
                ),
                name => (name == field).then(|| member.bit_offset()),
            }
        })
    }

    fn constant(&self, name: &str, variant: &str) -> Result<u32, Error> {
        let value = self.named(name).find_map(|found| {
            let Type::Enum(variants) = found else { return None };
            variants
                .members
                .iter()
                .find(|member| self.0.resolve_name(*member).is_ok_and(|name| name == variant))
                .map(btf_rs::EnumMember::val)
        });
        value.ok_or_else(|| Error::Missing(variant.into()))
    }

    /// The tracepoint's argument changed from a pid to a task, and distributions backported that.
    fn victim_is_task(&self) -> Result<bool, Error> {
        const NAME: &str = "btf_trace_mark_victim";
        let argument = self.named(NAME).find_map(|found| {
            let Type::Typedef(alias) = found else { return None };
            self.0.chained_type_iter(&alias).find_map(|step| {
                let Type::FuncProto(function) = step else { return None };
                // The first is the tracepoint's own data.
                self.0.resolve_chained_type(function.parameters.get(1)?).ok()
            })
        });
        argument
            .map(|argument| matches!(argument, Type::Ptr(_)))
            .ok_or_else(|| Error::Missing(NAME.into()))
    }
}
