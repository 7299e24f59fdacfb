//! Groups the kernel programs by the events that they report, and by how they attach.

use std::fs;

use crate::error::Error;

/// The LSM program, which belongs to no feature.
pub(crate) const DENY_HOOK: Hook = ("deny_write", "file_permission");

/// The kernel calls this function once for each OOM victim. Its compiler may have inlined it.
pub(crate) const KILL_FUNCTION: &str = "__oom_kill_process";

/// A group of programs that are only useful together. Each feature works without the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Reports the creation and removal of cgroups.
    Lifecycle,
    /// Reports other processes' writes to cgroup files.
    Writes,
    /// Reports OOM kills.
    Oom,
}

/// A way of attaching programs to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// Raw tracepoints.
    Tracepoint,
    /// fentry and fexit, which need ftrace's direct calls.
    Fentry,
    /// kprobes and kretprobes, which are slower, and which more kernels have.
    Kprobe,
}

/// A program's name in the object, and the tracepoint or function that it attaches to.
pub(crate) type Hook = (&'static str, &'static str);

impl Feature {
    /// Every feature.
    pub const ALL: [Self; 3] = [Self::Lifecycle, Self::Writes, Self::Oom];

    /// Returns the name that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lifecycle => "lifecycle",
            Self::Writes => "writes",
            Self::Oom => "oom",
        }
    }

    /// Returns the mechanisms that the feature can use, the best first.
    pub fn mechanisms(self) -> &'static [Mechanism] {
        match self {
            Self::Lifecycle => &[Mechanism::Tracepoint],
            Self::Writes | Self::Oom => &[Mechanism::Fentry, Mechanism::Kprobe],
        }
    }

    /// Returns the programs in the order in which they are attached. The one that opens a write or
    /// an incident comes last, so that everything that it opens is also closed.
    pub(crate) fn hooks(self, mechanism: Mechanism) -> &'static [Hook] {
        match (self, mechanism) {
            (Self::Lifecycle, _) => {
                &[("cgroup_mkdir", "cgroup_mkdir"), ("cgroup_rmdir", "cgroup_rmdir")]
            }
            (Self::Writes, Mechanism::Kprobe) => &[
                ("write_end_kprobe", "cgroup_file_write"),
                ("write_begin_kprobe", "cgroup_file_write"),
            ],
            (Self::Writes, _) => &[("cgroup_file_write", "cgroup_file_write")],
            (Self::Oom, Mechanism::Kprobe) => &[
                ("oom_end_kprobe", "oom_kill_process"),
                ("mark_victim", "mark_victim"),
                ("oom_kill_kprobe", KILL_FUNCTION),
                ("oom_begin_kprobe", "oom_kill_process"),
            ],
            (Self::Oom, _) => &[
                ("oom_end", "oom_kill_process"),
                ("mark_victim", "mark_victim"),
                ("oom_kill", KILL_FUNCTION),
                ("oom_begin", "oom_kill_process"),
            ],
        }
    }
}

impl Mechanism {
    /// Returns the name that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tracepoint => "tracepoint",
            Self::Fentry => "fentry",
            Self::Kprobe => "kprobe",
        }
    }

    /// Returns the program of this kind that runs when the agent sets its own name.
    pub(crate) fn canary(self) -> Hook {
        match self {
            Self::Tracepoint => ("canary_tracepoint", "task_rename"),
            Self::Fentry => ("canary_fexit", "__set_task_comm"),
            Self::Kprobe => ("canary_kprobe", "__set_task_comm"),
        }
    }

    /// Refuses a mechanism that needs ftrace while that is turned off. Its programs would not run, and
    /// attaching them can make the kernel disable ftrace until the next boot.
    pub(crate) fn check_ftrace(self) -> Result<(), Error> {
        // On arm64 a kprobe is a breakpoint.
        let needs_ftrace =
            self == Self::Fentry || self == Self::Kprobe && cfg!(target_arch = "x86_64");
        let is_off =
            || fs::read("/proc/sys/kernel/ftrace_enabled").is_ok_and(|text| text == b"0\n");
        if needs_ftrace && is_off() { Err(Error::FtraceOff) } else { Ok(()) }
    }
}

/// The result of attaching one feature. If any part of it failed, none of its programs stays attached.
#[derive(Debug)]
pub struct FeatureResult {
    /// The feature that was tried.
    pub feature: Feature,
    /// The result for each program up to the first failure, or an error if the kernel lacks something
    /// that the feature needs. In that case no program was tried.
    pub programs: Result<Vec<ProgramResult>, Error>,
}

/// The result of attaching one program.
#[derive(Debug)]
pub struct ProgramResult {
    /// The program's name in the object.
    pub name: &'static str,
    /// Whether the kernel verified and attached the program.
    pub attached: Result<(), Error>,
}

impl FeatureResult {
    /// Returns the feature's first error, or `Ok` if all of its programs are attached.
    pub fn into_result(self) -> Result<(), Error> {
        self.programs?.into_iter().try_for_each(|program| program.attached)
    }
}
