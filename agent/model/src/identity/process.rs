//! The processes that events mention: OOM victims and writers of cgroup files.

use serde::{Deserialize, Serialize};

/// A process that the OOM killer killed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The process id.
    pub pid: u32,
    /// The process name. A process can choose its own, so use it only in reports.
    pub comm: String,
    /// The resident memory that the process had, in bytes, if the kernel's log says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rss: Option<u64>,
    /// The id that the kernel's log has for it, if the node is in a pid namespace of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_pid: Option<u32>,
}

impl Process {
    /// Lists the first five known victims of an OOM kill, and says how many of `count` remain.
    pub fn list(known: &[Self], count: u64) -> String {
        let named: Vec<_> = known
            .iter()
            .take(5)
            .map(|process| format!("{} (pid {})", process.comm, process.pid))
            .collect();
        match count.saturating_sub(named.len() as u64) {
            0 => named.join(", "),
            rest if named.is_empty() => format!("{rest} unnamed"),
            rest => format!("{} and {rest} more", named.join(", ")),
        }
    }
}

/// The process that wrote to a cgroup file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Writer {
    /// The process id.
    pub pid: u32,
    /// The process name.
    pub comm: String,
    /// The id of the user that the process runs as.
    pub uid: u32,
    /// The name of the parent process.
    pub parent: String,
    /// The id of the parent process.
    pub parent_pid: u32,
    /// The cgroup that the process runs in.
    pub cgroup: String,
}
