//! The agent's flags.

use std::{
    net::{AddrParseError, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{ValueEnum, builder::BoolishValueParser};
use tracing_subscriber::EnvFilter;

use crate::{
    cli::client::AdminSocket,
    identity::PodUid,
    setting::{Limit, Units},
    source::registration::OnFailure,
};

#[derive(Debug, clap::Args)]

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
    /// Where the hook proxy looks for servers; used if it exists
    #[arg(
        long,
        env = "CGWARDEN_HOOK_REGISTRATION_DIR",
        value_name = "DIR",
        default_value = "/etc/runtime/hookserver.d"
    )]
    pub(super) hook_registration_dir: PathBuf,
    /// What the proxy does when a hook fails. With fail, no pod starts while a crashed agent is away
    #[arg(
        long,
        env = "CGWARDEN_HOOK_FAILURE_POLICY",
        value_enum,
        value_name = "POLICY",
        default_value = "ignore"
    )]
    pub(super) hook_failure_policy: OnFailure,
    /// The runtime's NRI socket, or off [default: /run/nri/nri.sock on the host, when it appears]
    #[arg(long, env = "CGWARDEN_NRI_SOCKET", value_name = "PATH")]
    pub(super) nri_socket: Option<PathBuf>,
    /// Adjust nothing through NRI, and write every value directly. For use beside a plugin that sets the same fields
    #[arg(long, env = "CGWARDEN_NRI_DIRECT_ONLY", value_parser = BoolishValueParser::new())]
    pub(super) nri_direct_only: bool,
    /// The runtime's CRI socket, or off [default: that of containerd, CRI-O, k3s or cri-dockerd, when it appears]
    #[arg(long, env = "CGWARDEN_CRI_SOCKET", value_name = "PATH")]
    pub(super) cri_socket: Option<PathBuf>,
    /// The system bus, through which systemd is told of new values, or off [default: the host's, if it runs systemd]
    #[arg(long, env = "CGWARDEN_DBUS_SOCKET", value_name = "PATH")]
    pub(super) dbus_socket: Option<PathBuf>,
    /// Whether the Kubernetes API is used
    #[arg(
        long,
        env = "CGWARDEN_KUBERNETES",
        value_enum,
        value_name = "WHEN",
        default_value = "auto"
    )]
    pub(super) kubernetes: Kubernetes,
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "CGWARDEN_NODE_NAME", value_name = "NAME", value_parser = node_name)]
    pub(super) node_name: Option<String>,
    /// The uid of the agent's own pod, which no policy selects [default: found from its cgroup]
    #[arg(long, env = "CGWARDEN_POD_UID", value_name = "UID", value_parser = PodUid::new)]
    pub(super) pod_uid: Option<PodUid>,
    /// Follow Koordinator's labels and annotations, in place of koordlet's hooks
    #[arg(long, env = "CGWARDEN_KOORDINATOR", value_parser = BoolishValueParser::new())]
    pub(super) koordinator: bool,
    /// With --koordinator, also bind a pod's memory to the NUMA nodes that the scheduler chose
    #[arg(long, env = "CGWARDEN_KOORDINATOR_NUMA_MEMORY", value_parser = BoolishValueParser::new())]
    pub(super) koordinator_numa_memory: bool,
    /// The host's cgroup mount, or on v1 the folder of its mounts [default: found from the mounts]
    #[arg(long, env = "CGWARDEN_CGROUP_ROOT", value_name = "DIR")]
    pub(super) cgroup_root: Option<PathBuf>,
    /// Where the host's files are, for the usual sockets and the device paths in policies
    #[arg(long, env = "CGWARDEN_HOST_ROOT", value_name = "DIR", default_value = "/")]
    pub(super) host_root: PathBuf,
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
    pub(super) observer: Backend,
    /// The size of the eBPF ring buffer
    #[arg(long, env = "CGWARDEN_EVENT_BUFFER", value_name = "BYTES", default_value = "1Mi", value_parser = buffer_size)]
    pub(super) event_buffer: u32,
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
    /// error, warn, info, debug or trace; or a filter such as info,cgwarden=debug
    #[arg(long, env = "CGWARDEN_LOG_LEVEL", value_name = "FILTER", default_value = "info", value_parser = log_filter)]
    pub(super) log_level: String,
    /// How log lines are written
    #[arg(
        long,
        env = "CGWARDEN_LOG_FORMAT",
        value_enum,
        value_name = "FORMAT",
        default_value = "auto"
    )]
    pub(super) log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Mode {
    /// Write settings and edit replies
    Enforce,
    /// Only report
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Backend {
    /// eBPF, or else inotify with a warning
    Auto,
    /// Fail if it cannot be loaded
    Ebpf,
    /// Cannot name writers
    Inotify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum RuntimeValues {
    /// Apply them and repair their drift
    Keep,
    /// Only report their drift
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum LogFormat {
    /// Text on a terminal, else JSON
    Auto,
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Kubernetes {
    /// In a pod, or with KUBECONFIG
    Auto,
    /// Fail if it is not configured
    On,
    Off,
}

/// Also takes an IPv4 address in brackets, so that one manifest fits both families.
fn address(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse().or_else(|_| text.replace(['[', ']'], "").parse())
}

/// It goes into field selectors, where a comma would start another.
pub(super) fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.');
    (is_plain && !name.is_empty())
        .then_some(name)
        .ok_or_else(|| "a node's name has letters, digits, - and .".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    (duration <= Duration::from_hours(24 * 365))
        .then_some(duration)
        .ok_or_else(|| "must be a year or less".into())
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| *period >= Duration::from_millis(100))
        .ok_or_else(|| "must be 100ms or more".into())
}

fn buffer_size(text: &str) -> Result<u32, String> {
    let bytes = Limit::parse(text, Units::Kubernetes).map_err(|invalid| invalid.0)?.amount();
    let bytes = bytes
        .and_then(|bytes| u32::try_from(bytes).ok())
        .filter(|bytes| (4096..=1 << 28).contains(bytes));
    bytes.map(u32::next_power_of_two).ok_or_else(|| "must be from 4Ki to 256Mi".into())
}

fn log_filter(text: &str) -> Result<String, String> {
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}
