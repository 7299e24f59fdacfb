//! Fits the kernel programs to the running kernel, by looking up field offsets in its BTF.

use std::fs;

use bytemuck::Zeroable;
use cgwarden_common::Parameters;

use crate::{
    btf::Types,
    error::{Error, KERNEL_BTF},
    feature::{Feature, KILL_FUNCTION, Mechanism},
};

const VICTIM_HOOK: &str = "btf_trace_mark_victim";
const MEMORY_INDEX: &str = "memory_cgrp_id";

/// What the programs need to know about the running kernel.
pub struct Layout {
    /// The offsets and flags that were found. The rest are zero.
    pub parameters: Parameters,
    /// For each of [`Feature::ALL`], whether the kernel has all that it needs.
    features: [Result<(), Missing>; 3],
    /// The same for the registers that kprobes read.
    registers: Result<(), Missing>,
    /// The same for the LSM program.
    denial: Result<(), Missing>,
}

/// The name of something that the kernel's BTF does not have.
#[derive(Clone)]
struct Missing(String);

impl Layout {
    /// Reads the running kernel's BTF.
    pub fn read(memory_on_v1: bool) -> Result<Self, Error> {
        let bytes =
            fs::read(KERNEL_BTF).map_err(|error| Error::UnreadableBtf(error.to_string()))?;
        let types =
            Types::parse(&bytes).map_err(|error| Error::UnreadableBtf(error.to_string()))?;
        Ok(Self::of(&types, memory_on_v1))
    }

    fn of(types: &Types, memory_on_v1: bool) -> Self {
        let mut lookup = Lookup { types, found: Parameters::zeroed() };
        let directories = lookup.directories();
        let tasks = directories.clone().and_then(|()| lookup.tasks());
        let writes = tasks.clone().and_then(|()| lookup.writes(memory_on_v1));
        let oom = tasks.and_then(|()| lookup.oom());
        let registers = lookup.registers();
        let denial = writes.clone().and_then(|()| lookup.files());
        Self { parameters: lookup.found, features: [directories, writes, oom], registers, denial }
    }

    /// Fails if the kernel lacks something that the LSM program needs.
    pub fn check_denial(&self) -> Result<(), Error> {
        self.denial.clone().map_err(|Missing(name)| Error::MissingFromBtf(name))
    }

    /// Fails if the kernel lacks something that a feature needs with this mechanism.
    pub fn check(&self, feature: Feature, mechanism: Mechanism) -> Result<(), Error> {
        let registers = if mechanism == Mechanism::Kprobe { &self.registers } else { &Ok(()) };
        let found = self.features[feature as usize].clone().and(registers.clone());
        found.map_err(|Missing(name)| Error::MissingFromBtf(name))
    }
}

/// Fills in the parameters, one group at a time.
struct Lookup<'a> {
    types: &'a Types<'a>,
    found: Parameters,
}

impl Lookup<'_> {
    /// Looks up what every program needs to identify and name a cgroup's directory.
    fn directories(&mut self) -> Result<(), Missing> {
        self.found.cgroup_kn = self.offset("cgroup", "kn")?;
        self.found.cgroup_root = self.offset("cgroup", "root")?;
        self.found.cgroup_root_hierarchy_id = self.offset("cgroup_root", "hierarchy_id")?;
        self.found.kernfs_node_id = self.offset("kernfs_node", "id")?;
        self.found.kernfs_node_name = self.offset("kernfs_node", "name")?;
        // Newer kernels have renamed this field.
        self.found.kernfs_node_parent = self
            .offset("kernfs_node", "__parent")
            .or_else(|_| self.offset("kernfs_node", "parent"))?;
        Ok(())
    }

    /// Looks up what is needed to describe a process, which is a writer or an OOM victim.
    fn tasks(&mut self) -> Result<(), Missing> {
        self.found.css_cgroup = self.offset("cgroup_subsys_state", "cgroup")?;
        self.found.task_cgroups = self.offset("task_struct", "cgroups")?;
        self.found.task_comm = self.offset("task_struct", "comm")?;
        self.found.task_group_leader = self.offset("task_struct", "group_leader")?;
        self.found.task_tgid = self.offset("task_struct", "tgid")?;
        self.found.task_thread_pid = self.offset("task_struct", "thread_pid")?;
        self.found.pid_level = self.offset("pid", "level")?;
        self.found.pid_numbers = self.offset("pid", "numbers")?;
        self.found.upid_ns = self.offset("upid", "ns")?;
        self.found.pid_namespace_inum =
            self.offset("pid_namespace", "ns")? + self.offset("ns_common", "inum")?;
        Ok(())
    }

    /// Looks up the registers in which this architecture passes arguments and results.
    fn registers(&mut self) -> Result<(), Missing> {
        let register = |name| self.offset("pt_regs", name);
        let offsets = if cfg!(target_arch = "aarch64") {
            let x0 = register("regs")?;
            [x0, x0 + 8, x0 + 16, x0]
        } else {
            [register("di")?, register("si")?, register("dx")?, register("ax")?]
        };
        let found = &mut self.found;
        [found.first_argument, found.second_argument, found.third_argument, found.return_value] =
            offsets;
        Ok(())
    }

    /// Looks up the way from an open file to its file system and its `kernfs_node`.
    fn files(&mut self) -> Result<(), Missing> {
        self.found.file_inode = self.offset("file", "f_inode")?;
        self.found.inode_private = self.offset("inode", "i_private")?;
        self.found.inode_super_block = self.offset("inode", "i_sb")?;
        self.found.super_block_magic = self.offset("super_block", "s_magic")?;
        Ok(())
    }

    fn writes(&mut self, memory_on_v1: bool) -> Result<(), Missing> {
        self.found.css_set_home = if memory_on_v1 {
            self.memory_state()?
        } else {
            // `dfl_cgrp` points at a cgroup, whose first field is a `cgroup_subsys_state` that points
            // back at it. The programs can therefore follow it like a controller's state.
            self.offset("css_set", "dfl_cgrp")?
        };
        self.found.kernfs_node_priv = self.offset("kernfs_node", "priv")?;
        self.found.kernfs_open_file_kn = self.offset("kernfs_open_file", "kn")?;
        self.found.task_real_parent = self.offset("task_struct", "real_parent")?;
        Ok(())
    }

    fn oom(&mut self) -> Result<(), Missing> {
        self.found.css_set_memory = self.memory_state()?;
        // The tracepoint's argument changed from a pid to a task. Distributions backported that, so
        // the kernel's version does not tell. Argument 0 is the tracepoint's private data.
        let victim_is_task =
            self.types.takes_pointer(VICTIM_HOOK, 1).ok_or_else(|| Missing(VICTIM_HOOK.into()))?;
        let sees_kills = self.types.has_function(KILL_FUNCTION);
        if !victim_is_task && !sees_kills {
            return Err(Missing(format!("function {KILL_FUNCTION}")));
        }
        self.found.victim_is_task = victim_is_task.into();
        self.found.sees_kills = sees_kills.into();
        self.found.mem_cgroup_css = self.offset("mem_cgroup", "css")?;
        self.found.oom_control_constraint = self.offset("oom_control", "constraint")?;
        self.found.oom_control_memcg = self.offset("oom_control", "memcg")?;
        Ok(())
    }

    /// Returns the offset in a `css_set` of the pointer to the memory controller's state.
    fn memory_state(&self) -> Result<u32, Missing> {
        let index = self
            .types
            .constant("cgroup_subsys_id", MEMORY_INDEX)
            .ok_or_else(|| Missing(MEMORY_INDEX.into()))?;
        Ok(self.offset("css_set", "subsys")? + index * usize::BITS / 8)
    }

    fn offset(&self, name: &str, field: &str) -> Result<u32, Missing> {
        self.types.offset(name, field).ok_or_else(|| Missing(format!("{name}.{field}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRUCTS: [(&str, &[&str]); 13] = [
        ("cgroup", &["kn", "root"]),
        ("cgroup_root", &["hierarchy_id"]),
        ("cgroup_subsys_state", &["cgroup"]),
        ("css_set", &["subsys", "dfl_cgrp"]),
        ("kernfs_node", &["id", "name", "parent", "priv"]),
        ("kernfs_open_file", &["kn"]),
        ("mem_cgroup", &["css"]),
        ("oom_control", &["constraint", "memcg"]),
        ("ns_common", &["inum"]),
        ("pid", &["level", "numbers"]),
        ("pid_namespace", &["ns"]),
        ("upid", &["nr", "ns"]),
        ("task_struct", &["cgroups", "comm", "group_leader", "real_parent", "tgid", "thread_pid"]),
    ];

    /// Builds the BTF of a kernel that has every name that the programs need, except `absent`.
    fn btf_without(absent: &str) -> Vec<u8> {
        let count = |length: usize| u32::try_from(length).unwrap();
        let mut names = b"\0other\0".to_vec();
        let mut name = |name: &str| {
            let at = count(names.len());
            names.extend(name.bytes().chain([0]));
            if name == absent { 1 } else { at }
        };
        // These are an int, a prototype that takes two ints, a typedef of it, a function and an enum.
        let mut types = [
            &[0, 1 << 24, 4, 32][..],
            &[0, 13 << 24 | 2, 0, 0, 1, 0, 1],
            &[name(VICTIM_HOOK), 8 << 24, 2],
            &[name(KILL_FUNCTION), 12 << 24, 2],
            &[name("cgroup_subsys_id"), 6 << 24 | 1, 4, name(MEMORY_INDEX), 4],
        ]
        .concat();
        for (owner, fields) in STRUCTS {
            types.extend([name(owner), 4 << 24 | count(fields.len()), 64]);
            for (index, field) in (0..).zip(fields) {
                types.extend([name(field), 1, index * 64]);
            }
        }
        let length = count(types.len() * 4);
        let header = [0x1_eb9f, 24, 0, length, length, count(names.len())];
        header.iter().chain(&types).flat_map(|word| word.to_ne_bytes()).chain(names).collect()
    }

    fn supported(absent: &str, memory_on_v1: bool) -> Vec<Feature> {
        let bytes = btf_without(absent);
        let layout = Layout::of(&Types::parse(&bytes).unwrap(), memory_on_v1);
        let mut supported = Vec::new();
        for feature in Feature::ALL {
            // This kernel has no `pt_regs`, which only kprobes need.
            assert!(layout.check(feature, Mechanism::Kprobe).is_err());
            match layout.check(feature, Mechanism::Fentry) {
                Ok(()) => supported.push(feature),
                Err(error) => assert!(error.to_string().contains(absent), "{error}"),
            }
        }
        supported
    }

    #[test]
    fn a_missing_name_fails_only_the_features_that_need_it() {
        use Feature::{Lifecycle, Oom, Writes};
        assert_eq!(supported("nothing", false), [Lifecycle, Writes, Oom]);
        assert_eq!(supported(KILL_FUNCTION, false), [Lifecycle, Writes]);
        assert_eq!(supported(MEMORY_INDEX, false), [Lifecycle, Writes]);
        assert_eq!(supported(MEMORY_INDEX, true), [Lifecycle]);
        assert_eq!(supported("kernfs_open_file", false), [Lifecycle, Oom]);
        assert_eq!(supported("tgid", false), [Lifecycle]);
        assert_eq!(supported("hierarchy_id", false), []);
    }
}
