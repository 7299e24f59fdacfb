//! The agent's flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use cgwarden_model::{
    identity::PodUid,
    setting::{Limit, Units},
};
use clap::{ValueEnum, builder::BoolishValueParser};

use crate::{
    claims::MaxProtected,
    cli::{
        client::AdminSocket,
        host::{Host, address},
        log::Log,
    },
    observer::Preference,
    source::registration::OnFailure,
};

#[derive(Debug, clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Run {
    /// Where policy files are read from; changes apply at once
    #[arg(
        long,
        env = "CGWARDEN_POLICY_DIR",
        value_name = "DIR",
        default_value = "/etc/cgwarden/policies"
    )]
    pub(super) policy_dir: PathBuf,
    /// Where state and history are kept
    #[arg(
        long,
        env = "CGWARDEN_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/cgwarden"
    )]
    pub(super) state_dir: PathBuf,
    /// The socket on which the hook proxy calls
    #[arg(
        long,
        env = "CGWARDEN_HOOK_SOCKET",
        value_name = "PATH",
        default_value = "/run/cgwarden/hooks.sock"
    )]
    pub(super) hook_socket: PathBuf,
    #[command(flatten)]
    pub(super) admin: AdminSocket,
    #[command(flatten)]
    pub(super) host: Host,
    /// What the proxy does when a hook fails. With fail, no pod starts while a crashed agent is away
    #[arg(
        long,
        env = "CGWARDEN_HOOK_FAILURE_POLICY",
        value_enum,
        value_name = "POLICY",
        default_value = "ignore"
    )]
    pub(super) hook_failure_policy: OnFailure,
    /// How long a hook waits for the disk, and behind the proxy for cgroup writes too
    #[arg(long, env = "CGWARDEN_HOOK_TIMEOUT", value_name = "DURATION", default_value = "350ms", value_parser = period)]
    pub(super) hook_timeout: Duration,
    /// Adjust nothing through NRI, and write every value directly. For use beside a plugin that sets the same fields
    #[arg(long, env = "CGWARDEN_NRI_DIRECT_ONLY", value_parser = BoolishValueParser::new())]
    pub(super) nri_direct_only: bool,
    /// Also give kubelet's QoS tiers the memory protection of their pods, which has no effect without that
    #[arg(long, env = "CGWARDEN_TIERS", value_parser = BoolishValueParser::new())]
    pub(super) tiers: bool,
    /// The most memory.min that the node's pods get together: bytes, a percentage of allocatable memory, or max
    #[arg(long, env = "CGWARDEN_MAX_PROTECTED", value_name = "AMOUNT", default_value = "50%", value_parser = max_protected)]
    pub(super) max_protected: MaxProtected,
    /// The uid of the agent's own pod, which no policy selects [default: found from its cgroup]
    #[arg(long, env = "CGWARDEN_POD_UID", value_name = "UID", value_parser = PodUid::new)]
    pub(super) pod_uid: Option<PodUid>,
    /// Follow Koordinator's labels and annotations, in place of koordlet's hooks
    #[arg(long, env = "CGWARDEN_KOORDINATOR", value_parser = BoolishValueParser::new())]
    pub(super) koordinator: bool,
    /// With --koordinator, also bind a pod's memory to the NUMA nodes that the scheduler chose
    #[arg(long, env = "CGWARDEN_KOORDINATOR_NUMA_MEMORY", value_parser = BoolishValueParser::new())]
    pub(super) koordinator_numa_memory: bool,
    /// The namespace of KubeDirector's system catalog of apps
    #[arg(
        long,
        env = "CGWARDEN_KUBEDIRECTOR_NAMESPACE",
        value_name = "NAME",
        default_value = "kubedirector"
    )]
    pub(super) kubedirector_namespace: String,

    /// How long a pod is watched after a gated change, before its PostCheck
    #[arg(long, env = "CGWARDEN_ROLLOUT_SETTLE", value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(super) rollout_settle: Duration,

    /// Serves /metrics, /healthz and /readyz
    #[arg(
        long,
        env = "CGWARDEN_METRICS_ADDR",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:9467",
        value_parser = address
    )]
    pub(super) metrics_addr: SocketAddr,
    /// Whether anything is written or adjusted
    #[arg(long, env = "CGWARDEN_MODE", value_enum, default_value = "enforce")]
    pub(super) mode: Mode,
    /// How kernel events are seen
    #[arg(long, env = "CGWARDEN_OBSERVER", value_enum, default_value = "auto")]
    pub(super) observer: Preference,
    /// The size of the eBPF ring buffer
    #[arg(long, env = "CGWARDEN_EVENT_BUFFER", value_name = "BYTES", default_value = "1Mi", value_parser = buffer_size)]
    pub(super) event_buffer: u32,
    /// Whether the eBPF observer goes on recording while no agent runs
    #[arg(long, env = "CGWARDEN_PIN", value_enum, value_name = "WHEN", default_value = "auto")]
    pub(super) pin: Pin,
    /// Where the eBPF observer is pinned
    #[arg(
        long,
        env = "CGWARDEN_PIN_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/cgwarden"
    )]
    pub(super) pin_dir: PathBuf,
    /// What happens to a system call that the agent has no use for, once it has started
    #[arg(long, env = "CGWARDEN_SECCOMP", value_enum, value_name = "ACTION", default_value = "on")]
    pub(super) seccomp: Seccomp,
    /// What happens to the values that the runtime asked for
    #[arg(
        long,
        env = "CGWARDEN_RUNTIME_VALUES",
        value_enum,
        value_name = "ACTION",
        default_value = "keep"
    )]
    pub(super) runtime_values: RuntimeValues,
    /// How often everything is verified, as a safety net
    #[arg(long, env = "CGWARDEN_RESYNC", value_name = "DURATION", default_value = "5m", value_parser = period)]
    pub(super) resync: Duration,
    /// How long the runtime has to remove a stopped container's cgroup before the agent does
    #[arg(long, env = "CGWARDEN_GC_GRACE", value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(super) gc_grace: Duration,
    /// How long an ended container's name and OOM metrics are kept
    #[arg(long, env = "CGWARDEN_LINGER", value_name = "DURATION", default_value = "15m", value_parser = duration)]
    pub(super) linger: Duration,
    /// How many containers are tracked at most, and how many pods
    #[arg(long, env = "CGWARDEN_MAX_CONTAINERS", value_name = "COUNT", default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) max_containers: u32,

    /// How many events the history keeps, and how many OOM, operator and override events besides
    #[arg(long, env = "CGWARDEN_HISTORY", value_name = "COUNT", default_value = "50000", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) history: u32,

    #[command(flatten)]
    pub(super) log: Log,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Mode {
    /// Write settings and edit replies
    Enforce,
    /// Only report
    Audit,
    /// Leave everything as it is, as after `cgwarden pause`
    Pause,
    /// Put back what was changed, as with `cgwarden restore`; ready once that is done
    Restore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum RuntimeValues {
    /// Apply them and repair their drift
    Keep,
    /// Only report their drift
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Pin {
    /// If --pin-dir is in a bpffs
    Auto,
    /// Make no pins, and remove those of an earlier agent
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Seccomp {
    /// The call fails with ENOSYS
    On,
    /// The kernel kills the agent
    Kill,
    /// There is no filter
    Off,
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration > Duration::from_hours(24 * 365) {
        return Err("must be a year or less".into());
    }
    Ok(duration)
}

fn period(text: &str) -> Result<Duration, String> {
    let period = duration(text)?;
    if period < Duration::from_millis(100) {
        return Err("must be 100ms or more".into());
    }
    Ok(period)
}

fn max_protected(text: &str) -> Result<MaxProtected, String> {
    match text.strip_suffix('%').map(str::parse) {
        Some(Ok(percent @ 0..=100)) => Ok(MaxProtected::Percent(percent)),
        Some(_) => Err("a percentage must be a whole number from 0 to 100".into()),
        None => Limit::parse(text, Units::Kubernetes).map(MaxProtected::Bytes).map_err(|why| why.0),
    }
}

fn buffer_size(text: &str) -> Result<u32, String> {
    let bytes = Limit::parse(text, Units::Kubernetes).map_err(|invalid| invalid.0)?.amount();
    let bytes = bytes
        .and_then(|bytes| u32::try_from(bytes).ok())
        .filter(|bytes| (4096..=1 << 28).contains(bytes));
    bytes.map(u32::next_power_of_two).ok_or_else(|| "must be from 4Ki to 256Mi".into())
}
