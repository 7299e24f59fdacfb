//! `cgwarden run`: puts the agent together.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, IsTerminal},
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use cgwarden_proto::{admin, hooks};
use clap::ValueEnum;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tonic::transport::Server;
use tracing_subscriber::EnvFilter;

use super::client::AdminSocket;
use crate::{
    cgroup::{self, Tree},
    enforce::{Config, Engine},
    identity::Name,
    observer::{Ebpf, Inotify, Observer},
    report,
    setting::{Limit, Units},
    source::{
        admin::Admin,
        files::Watcher,
        hooks::Hooks,
        registration::{self, OnFailure},
        socket,
    },
    store::Store,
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
    policy_dir: PathBuf,
    /// Where state and history are kept
    #[arg(
        long,
        env = "CGWARDEN_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/cgwarden"
    )]
    state_dir: PathBuf,
    /// The socket on which the hook proxy calls
    #[arg(
        long,
        env = "CGWARDEN_HOOK_SOCKET",
        value_name = "PATH",
        default_value = "/run/cgwarden/hooks.sock"
    )]
    hook_socket: PathBuf,
    #[command(flatten)]
    admin: AdminSocket,
    /// Where the hook proxy looks for servers; used if it exists
    #[arg(
        long,
        env = "CGWARDEN_HOOK_REGISTRATION_DIR",
        value_name = "DIR",
        default_value = "/etc/runtime/hookserver.d"
    )]
    hook_registration_dir: PathBuf,
    /// What the proxy does when a hook fails. With fail, no pod starts while a crashed agent is away
    #[arg(
        long,
        env = "CGWARDEN_HOOK_FAILURE_POLICY",
        value_enum,
        value_name = "POLICY",
        default_value = "ignore"
    )]
    hook_failure_policy: OnFailure,
    /// The host's cgroup mount, or on v1 the folder of its mounts [default: found from the mounts]
    #[arg(long, env = "CGWARDEN_CGROUP_ROOT", value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
    /// Where the host's files are, for the device paths in policies
    #[arg(long, env = "CGWARDEN_HOST_ROOT", value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// Serves /metrics, /healthz and /readyz
    #[arg(
        long,
        env = "CGWARDEN_METRICS_ADDR",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:9467"
    )]
    metrics_addr: SocketAddr,
    /// Whether anything is written or adjusted
    #[arg(long, env = "CGWARDEN_MODE", value_enum, default_value = "enforce")]
    mode: Mode,
    /// How kernel events are seen
    #[arg(long, env = "CGWARDEN_OBSERVER", value_enum, default_value = "auto")]
    observer: Backend,
    /// The size of the eBPF ring buffer
    #[arg(long, env = "CGWARDEN_EVENT_BUFFER", value_name = "BYTES", default_value = "1Mi", value_parser = buffer_size)]
    event_buffer: u32,
    /// What happens to the values that the runtime asked for
    #[arg(
        long,
        env = "CGWARDEN_RUNTIME_VALUES",
        value_enum,
        value_name = "ACTION",
        default_value = "keep"
    )]
    runtime_values: RuntimeValues,
    /// How often everything is verified, as a safety net
    #[arg(long, env = "CGWARDEN_RESYNC", value_name = "DURATION", default_value = "5m", value_parser = period)]
    resync: Duration,
    /// How long the runtime has to remove a stopped container's cgroup before the agent does
    #[arg(long, env = "CGWARDEN_GC_GRACE", value_name = "DURATION", default_value = "10s", value_parser = duration)]
    gc_grace: Duration,
    /// How long an ended container's name and OOM metrics are kept
    #[arg(long, env = "CGWARDEN_LINGER", value_name = "DURATION", default_value = "15m", value_parser = duration)]
    linger: Duration,
    /// error, warn, info, debug or trace; or a filter such as info,cgwarden=debug
    #[arg(long, env = "CGWARDEN_LOG_LEVEL", value_name = "FILTER", default_value = "info", value_parser = log_filter)]
    log_level: String,
    /// How log lines are written
    #[arg(
        long,
        env = "CGWARDEN_LOG_FORMAT",
        value_enum,
        value_name = "FORMAT",
        default_value = "auto"
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Mode {
    /// Write settings and edit replies
    Enforce,
    /// Only report
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Backend {
    /// eBPF, or else inotify with a warning
    Auto,
    /// Fail if it cannot be loaded
    Ebpf,
    /// Cannot name writers
    Inotify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum RuntimeValues {
    /// Apply them and repair their drift
    Keep,
    /// Only report their drift
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum LogFormat {
    /// Text on a terminal, else JSON
    Auto,
    Text,
    Json,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<()> {
        self.start_logging();
        // An agent that has lost a thread would look healthy and do nothing. A restart loses nothing.
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report_panic(panic);
            std::process::abort();
        }));
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let _lock = lock(&self.state_dir)?;
        let tree = Tree::open(self.cgroup_root.as_deref())?;
        let version = tree.version();
        let mut warnings = Vec::new();
        let observer = self.observer(&tree, &mut warnings)?;
        let backend = observer.backend();

        // Bound after the slow part: the proxy passes over a closed socket, but waits on a silent one.
        let hook_calls = socket::listen(&self.hook_socket)?;
        let admin_calls = socket::listen(&self.admin.admin_socket)?;
        let scrapes = TcpListener::bind(self.metrics_addr)
            .await
            .with_context(|| format!("cannot serve metrics on {}", self.metrics_addr))?;

        let boot = procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?;
        let (store, restored, store_problem) = Store::open(&self.state_dir, boot.trim())?;
        let engine = Engine::new(self.config(), tree, observer, store, restored)?;
        if store_problem.is_some() {
            engine.metrics().store_error();
        }
        let is_registered = self.register(self.hook_failure_policy, &mut warnings);
        warnings
            .into_iter()
            .chain(store_problem)
            .for_each(|warning| engine.warn(Name::default(), warning));
        self.follow_policies(
            &engine,
            is_registered && self.hook_failure_policy == OnFailure::Ignore,
        )?;
        engine.start()?;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), cgroup = version, observer = backend, metrics = %scrapes.local_addr()?, "started");

        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(hooks::DESCRIPTORS)
        };
        let hook_server = Server::builder()
            .add_service(hooks::runtime_hook_service_server::RuntimeHookServiceServer::new(Hooks(
                engine.clone(),
            )))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .serve_with_incoming(hook_calls);
        let admin_server = Server::builder().serve_with_incoming(
            admin::admin_server::AdminServer::new(Admin(engine.clone())),
            admin_calls,
        );
        let result = tokio::select! {
            served = hook_server => served.context("the hook socket failed"),
            served = admin_server => served.context("the admin socket failed"),
            never = report::serve(scrapes, engine.clone()) => match never {},
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };

        if is_registered && self.hook_failure_policy == OnFailure::Fail {
            self.register(OnFailure::Ignore, &mut Vec::new());
        }
        for socket in [&self.hook_socket, &self.admin.admin_socket] {
            // The next agent replaces a socket that stays.
            let _ = fs::remove_file(socket);
        }
        engine.stop();
        tracing::info!("stopped; every cgroup keeps its values");
        result
    }

    fn start_logging(&self) {
        let is_terminal = io::stderr().is_terminal();
        let logs = tracing_subscriber::fmt()
            .with_env_filter(&self.log_level)
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        if self.log_format == LogFormat::Json || self.log_format == LogFormat::Auto && !is_terminal
        {
            logs.json().flatten_event(true).init();
        } else {
            logs.with_ansi(is_terminal).init();
        }
    }

    fn config(&self) -> Config {
        Config {
            audit: self.mode == Mode::Audit,
            reports_runtime: self.runtime_values == RuntimeValues::Report,
            resync: self.resync,
            gc_grace: self.gc_grace,
            linger: self.linger,
            host_root: self.host_root.clone(),
            own_pod: cgroup::own_pod(),
        }
    }

    fn observer(
        &self,
        tree: &Tree,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Box<dyn Observer>> {
        if self.observer != Backend::Inotify {
            let loaded = if tree.is_plain_folder() {
                Err(anyhow::anyhow!("the cgroup root is a plain folder"))
            } else {
                Ebpf::load(self.event_buffer, tree.version() != "v2").map_err(anyhow::Error::from)
            };
            match loaded {
                Ok(ebpf) => return Ok(Box::new(ebpf)),
                Err(error) if self.observer == Backend::Ebpf => {
                    return Err(error.context("cannot start the eBPF observer"));
                }
                Err(error) => warnings.push(format!(
                    "eBPF is not available, so inotify is used and writers are not named: {error:#}"
                )),
            }
        }
        let mut inotify = Inotify::new().context("cannot start the inotify observer")?;
        if !tree.is_plain_folder()
            && let Err(error) = inotify.read_kernel_log()
        {
            warnings.push(format!("cannot read /dev/kmsg, so OOM kills are counted but their victims not named: {error}"));
        }
        Ok(Box::new(inotify))
    }

    fn register(&self, on_failure: OnFailure, warnings: &mut Vec<String>) -> bool {
        registration::register(&self.hook_registration_dir, &self.hook_socket, on_failure)
            .unwrap_or_else(|error| {
                warnings.push(format!("not registered with the hook proxy: {error}"));
                false
            })
    }

    /// Loads the policies now, and again on each change.
    fn follow_policies(&self, engine: &Engine, proxy_ignores_refusals: bool) -> anyhow::Result<()> {
        let (engine, directory) = (engine.clone(), self.policy_dir.clone());
        let mut warned = Vec::new();
        let mut take = move |files| {
            match files {
                Ok(files) => engine.load_policies(files),
                Err(error) => engine.warn(
                    Name::default(),
                    format!(
                        "cannot list {}; the policies stay as they are: {error}",
                        directory.display()
                    ),
                ),
            }
            let failing = engine.failing_policies();
            for policy in
                failing.iter().filter(|policy| proxy_ignores_refusals && !warned.contains(*policy))
            {
                let message = format!(
                    "policy {policy} says failurePolicy: Fail, which the hook proxy only honours with --hook-failure-policy fail"
                );
                engine.warn(Name::default(), message);
            }
            warned = failing;
        };
        let mut watcher =
            Watcher::new(&self.policy_dir).context("cannot watch the policy directory")?;
        take(watcher.read());
        Ok(watcher.follow(self.resync, take)?)
    }
}

/// Held for the agent's whole life, so that no second one uses the same state.
fn lock(directory: &Path) -> anyhow::Result<File> {
    let opened = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
        .and_then(|()| File::open(directory));
    let file = opened
        .with_context(|| format!("cannot open the state directory {}", directory.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another agent is using {}", directory.display()),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", directory.display()))
        }
    }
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
