//! Groups the kernel programs by the events that they report.

use crate::error::Error;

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

impl Feature {
    /// Returns the name of each program and of the tracepoint or function that it attaches to.
    ///
    /// The programs are attached in this order. `oom_begin` comes last, so that every incident
    /// that it opens is also closed by `oom_end`.
    pub(crate) fn programs(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Lifecycle => {
                &[("cgroup_mkdir", "cgroup_mkdir"), ("cgroup_rmdir", "cgroup_rmdir")]
            }
            Self::Writes => &[("cgroup_file_write", "cgroup_file_write")],
            Self::Oom => &[
                ("oom_end", "oom_kill_process"),
                ("mark_victim", "mark_victim"),
                ("oom_kill", KILL_FUNCTION),
                ("oom_begin", "oom_kill_process"),
            ],
        }
    }
}

/// The result of attaching one feature. If any part of it failed, none of its programs stays attached.
#[derive(Debug)]
pub struct FeatureResult {
    /// The feature that was tried.
    pub feature: Feature,
    /// The result for each program, or an error if the kernel's BTF lacks something that the
    /// feature needs. In that case no program was tried.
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
