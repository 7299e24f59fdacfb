//! `cgwarden run` builds the parts of the agent and starts them.

mod flags;
mod memory;
mod peers;
mod privileges;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, IsTerminal},
    net::TcpListener,
    os::unix::fs::DirBuilderExt,
    path::Path,
    thread,
};

use anyhow::{Context, bail};
use cgwarden_proto::{admin, hooks};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;

pub use self::flags::Run;
use cgwarden_model::{identity::Name, policy::Loaded};

use self::{
    flags::{Backend, LogFormat, Mode, RuntimeValues},
    peers::Peers,
};
use crate::{
    admin::Admin,
    cgroup::{self, Tree},
    claims::{Conventions, NodeOptions},
    clock::{Clock, Time},
    engine::{self, Config, Engine, policies},
    observer::{Ebpf, Inotify, Observer},
    plan::{self, Pause},
    report,
    source::{
        files::Watcher,
        hooks::Hooks,
        registration::{OnFailure, Registrar},
        socket,
    },
    store::{Database, Restored},
};

/// The stored state and the policy files, as they are at the start.
struct FromDisk {
    store: Database,
    restored: Restored,
    store_problem: Option<String>,
    watcher: Watcher,
    policies: io::Result<Vec<Loaded>>,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<()> {
        memory::disable_huge_pages();
        self.start_logging();
        // Abort on any panic. An agent that has lost a thread would look healthy and do nothing,
        // whereas a restart loses no state.
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report_panic(panic);
            std::process::abort();
        }));
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let _lock = lock(&self.state_dir)?;
        let tree = Tree::open(self.host.cgroup_root.as_deref())?;
        let version = tree.version();
        let mut warnings = Vec::new();
        // Loading the observer and reading the disk take about equally long, so they run in
        // parallel. The extra thread ends before the capabilities are dropped.
        let (observer, from_disk) = thread::scope(|scope| {
            let reading = scope.spawn(|| self.read_disk());
            (self.observer(&tree, &mut warnings), reading.join().expect("a panic aborts"))
        });
        let (observer, FromDisk { store, restored, store_problem, watcher, policies }) =
            (observer?, from_disk?);
        let backend = observer.backend();
        if let Err(error) = privileges::drop_unneeded(backend == "ebpf", &self.host.host_root) {
            warnings.push(format!("cannot give up the capabilities that are not needed: {error}"));
        }
        let peers = Peers::find(&self, &tree, &mut warnings).await?;

        // Bind the sockets only after the slow steps. The proxy skips a hook server whose socket is
        // closed, but waits for one that does not reply.
        let hook_calls = socket::listen(&self.hook_socket)?;
        let admin_calls = socket::listen(&self.admin.admin_socket)?;
        let scrapes = TcpListener::bind(self.metrics_addr)
            .with_context(|| format!("cannot serve metrics on {}", self.metrics_addr))?;

        let engine = Engine::new(
            self.config(&peers),
            Clock::monotonic(),
            tree,
            observer,
            (store, restored),
        )?;
        if store_problem.is_some() {
            engine.metrics().store_error();
        }
        let registrar = Registrar {
            directory: self.host.hook_registration_dir.clone(),
            socket: self.hook_socket.clone(),
            on_failure: self.hook_failure_policy,
        };
        let registered = if engine.read(|state| state.context.mode().restores()) {
            registrar.withdraw().map(|()| false)
        } else {
            registrar.register()
        };
        let is_registered = registered
            .map_err(|error| warnings.push(format!("not registered with the hook proxy: {error}")))
            == Ok(true);
        warnings
            .into_iter()
            .chain(store_problem)
            .for_each(|warning| engine.warn(Name::default(), warning));
        self.follow_policies(&engine, watcher, policies)?;
        if is_registered && self.hook_failure_policy == OnFailure::Ignore {
            policies::note_proxy_ignores_refusals(&engine);
        }
        let peers = peers.start(&engine)?;
        let metrics_addr = scrapes.local_addr()?;
        report::spawn_server(scrapes, engine.clone())?;
        memory::trim_heap();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), cgroup = version, observer = backend, metrics = %metrics_addr, "started");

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
            admin::admin_server::AdminServer::new(Admin(engine.clone(), registrar.clone())),
            admin_calls,
        );
        let result = tokio::select! {
            served = hook_server => served.context("the hook socket failed"),
            served = admin_server => served.context("the admin socket failed"),
            never = peers => match never {},
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };

        if registrar.is_registered() && self.hook_failure_policy == OnFailure::Fail {
            // Let pods start while the agent is stopped. The error is ignored, because the agent is
            // exiting and cannot retry.
            let _ = Registrar { on_failure: OnFailure::Ignore, ..registrar }.register();
        }
        for socket in [&self.hook_socket, &self.admin.admin_socket] {
            // The error is ignored, because the next agent replaces a socket that is left behind.
            let _ = fs::remove_file(socket);
        }
        engine::stop(&engine).await;
        tracing::info!("stopped; every cgroup keeps its values");
        result
    }

    fn read_disk(&self) -> anyhow::Result<FromDisk> {
        let boot = procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?;
        let (mut store, restored, store_problem) = Database::open(&self.state_dir, boot.trim())?;
        store.history = self.history;
        let mut watcher =
            Watcher::new(&self.policy_dir).context("cannot watch the policy directory")?;
        let policies = watcher.read();
        Ok(FromDisk { store, restored, store_problem, watcher, policies })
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

    fn config(&self, peers: &Peers) -> Config {
        let mode = plan::Mode {
            audit: self.mode == Mode::Audit,
            reports_runtime_values: self.runtime_values == RuntimeValues::Report,
            nri_direct_only: self.nri_direct_only,
            pause: match self.mode {
                Mode::Pause => Some(Pause::Until(Time::MAX)),
                Mode::Restore => Some(Pause::Restored),
                Mode::Enforce | Mode::Audit => None,
            },
        };
        let node = NodeOptions {
            mode,
            has_kubernetes: peers.has_cluster(),
            own_pod: self.pod_uid.clone().or_else(cgroup::own_pod),
            system_catalog: self.kubedirector_namespace.as_str().into(),
            koordinator: match (self.koordinator, self.koordinator_numa_memory) {
                (false, _) => Conventions::Ignored,
                (true, false) => Conventions::Followed,
                (true, true) => Conventions::FollowedWithNumaMemory,
            },
        };
        Config {
            node,
            resync: self.resync,
            gc_grace: self.gc_grace,
            linger: self.linger,
            max_containers: self.max_containers as usize,
            host_root: self.host.host_root.clone(),
            systemd_socket: peers.dbus.clone(),
            rollout_settle: self.rollout_settle,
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
                Ebpf::load(self.event_buffer, tree.has_memory_on_v1()).map_err(anyhow::Error::from)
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

    /// Loads the policies now, and again on each change.
    fn follow_policies(
        &self,
        engine: &Engine,
        watcher: Watcher,
        first: io::Result<Vec<Loaded>>,
    ) -> anyhow::Result<()> {
        let (engine, directory) = (engine.clone(), self.policy_dir.clone());
        let on_reload = move |files| match files {
            Ok(files) => policies::load_files(&engine, files),
            Err(error) => engine.warn(
                Name::default(),
                format!(
                    "cannot list {}; the policies stay as they are: {error}",
                    directory.display()
                ),
            ),
        };
        on_reload(first);
        Ok(watcher.follow(self.resync, on_reload)?)
    }
}

/// Locks the state directory. The agent keeps the lock until it exits, so that no second agent uses
/// the same state.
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
