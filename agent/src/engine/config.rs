//! The flags that the engine needs.

use std::{path::PathBuf, time::Duration};

use crate::claims::NodeOptions;

#[derive(Clone, Debug)]
pub struct Config {
    pub node: NodeOptions,
    /// How often every cgroup is reconciled even without an event.
    pub resync: Duration,
    /// How long the runtime has to remove a stopped container's cgroup before the agent does.
    pub gc_grace: Duration,
    /// How long an ended container's name and OOM metrics are kept.
    pub linger: Duration,
    /// How long a hook or a write waits for the store, and a hook from the proxy for anything.
    pub hook_timeout: Duration,
    /// The most containers that are tracked, and also the most pods.
    pub max_containers: usize,
    /// Where the host's files are, for the device paths in policies.
    pub host_root: PathBuf,
    /// The sockets at which systemd may answer. A node without systemd has none.
    pub systemd_sockets: Vec<PathBuf>,
    /// How long a gated change is watched before its PostCheck.
    pub rollout_settle: Duration,
}
