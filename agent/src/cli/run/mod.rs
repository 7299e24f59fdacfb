//! `cgwarden run` builds the parts of the agent and starts them.

mod flags;
mod memory;
mod observer;
mod peers;
mod privileges;
mod seccomp;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    net::TcpListener,
    os::unix::fs::DirBuilderExt,
    path::Path,
    thread,
};

use anyhow::{Context, bail};
use cgwarden_model::{identity::Name, policy::Loaded};
use cgwarden_proto::{admin, hooks};
use tokio::{
    net::UnixStream,
    signal::unix::{SignalKind, signal},
};
use tokio_stream::Stream;
use tonic::transport::Server;

use self::{
    flags::{Mode, Pin, RuntimeValues},
    peers::Peers,
};
use crate::{
    admin::Admin,
    cgroup::{self, Tree},
    claims::{Conventions, NodeOptions},
    clock::{Clock, Time},
    engine::{self, Config, Engine, policies},
    observer::{Observer, OomLog, PinDir, backend_name},
    plan::{self, Pause},
    report::{self, Bound, LOG_BUFFER},
    source::{
        files::Watcher,
        hooks::Hooks,
        machine,
        registration::{OnFailure, Registrar},
        socket,
    },
    store::{Database, Restored},
};

pub use self::flags::Run;

/// A client's further calls wait in the client.
const MAX_CALLS_PER_CONNECTION: u32 = 128;

/// The stored state and the policy files, as they are at the start.
struct FromDisk {
    store: Database,
    restored: Restored,
    store_problems: Vec<String>,
    watcher: Watcher,
    policies: Vec<Loaded>,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<()> {
        self.log.start();
        let result = Box::pin(self.serve()).await;
        LOG_BUFFER.drain();
        result
    }

    async fn serve(self) -> anyhow::Result<()> {
        memory::disable_huge_pages();
        abort_on_panic();
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let _lock = lock(&self.state_dir)?;
        let tree = Tree::open(self.host.cgroup_root.as_deref())?;
        let version = tree.version();
        let mut warnings = Vec::new();
        // The machine's own pins are unrelated to a plain folder.
        let pins = if tree.is_plain_folder() { None } else { PinDir::at(&self.pin_dir) };
        // Loading the observer and reading the disk take about equally long, so they run in
        // parallel. The extra thread ends before the capabilities are dropped.
        let (observer, from_disk) = thread::scope(|scope| {
            let reading = scope.spawn(|| self.read_disk());
            (
                observer::start(&self, &tree, pins.as_ref(), &mut warnings),
                reading.join().expect("a panic aborts"),
            )
        });
        let (observer, FromDisk { store, restored, store_problems, watcher, policies }) =
            (observer?, from_disk?);
        let backend = backend_name(observer.choices());
        let uses_ebpf = observer.choices().iter().any(|choice| choice.mechanism.is_some());
        // Without the right to read the kernel's log, OOM events only lack the amounts of memory.
        let oom_log = if tree.is_plain_folder() { None } else { OomLog::open().ok() };
        if let Err(error) = privileges::drop_unneeded(uses_ebpf, &self.host.host_root) {
            warnings.push(format!("cannot give up the capabilities that are not needed: {error}"));
        }
        LOG_BUFFER.spawn()?;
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
            Box::new(observer),
            (store, restored),
        )?;
        engine.set_oom_log(oom_log);
        if !store_problems.is_empty() {
            engine.metrics().store_error();
        }
        let registrar = Registrar {
            directory: self.host.hook_registration_dir.clone(),
            socket: self.hook_socket.clone(),
            on_failure: self.hook_failure_policy,
        };
        let is_registered = register(&engine, &registrar, &mut warnings);
        let keeps_pins = self.pin == Pin::Auto && uses_ebpf;
        observer::remove_unneeded_pins(&engine, pins.as_ref(), keeps_pins, &mut warnings);
        warnings
            .into_iter()
            .chain(store_problems)
            .for_each(|warning| engine.warn(Name::default(), warning));
        policies::load_files(&engine, policies);
        let loader = engine.clone();
        watcher.follow(self.resync, move |files| policies::load_files(&loader, files))?;
        if is_registered && self.hook_failure_policy == OnFailure::Ignore {
            policies::note_proxy_ignores_refusals(&engine);
        }
        let runs_programs = peers.runs_programs();
        let peers = peers.start(&engine)?;
        if !engine.tree().is_plain_folder()
            && let Err(error) = machine::follow(engine.clone())
        {
            let message = format!("changes of CPUs, swap and disks only show at a resync: {error}");
            engine.warn(Name::default(), message);
        }
        let metrics_addr = scrapes.local_addr()?;
        report::spawn_server(scrapes, engine.clone())?;
        if let Err(error) = seccomp::install(self.seccomp, runs_programs) {
            engine.warn(Name::default(), format!("there is no seccomp filter: {error}"));
        }
        memory::trim_heap();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), cgroup = version, observer = backend, metrics = %metrics_addr, "started");

        let hook_server = serve_hooks(&engine, hook_calls)?;
        let admin = Admin::new(engine.clone(), registrar.clone(), pins);
        let admin_server = server().serve_with_incoming(
            admin::admin_server::AdminServer::new(admin),
            socket::bounded(admin_calls, &engine, Bound::AdminConnections),
        );
        let result = tokio::select! {
            served = hook_server => served.context("the hook socket failed"),
            served = admin_server => served.context("the admin socket failed"),
            never = peers => match never {},
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };

        self.stop(&engine, registrar);
        result
    }

    fn stop(&self, engine: &Engine, registrar: Registrar) {
        if registrar.is_registered() && self.hook_failure_policy == OnFailure::Fail {
            // Let pods start while the agent is stopped. The error is ignored, because the agent is
            // exiting and cannot retry.
            let _ = Registrar { on_failure: OnFailure::Ignore, ..registrar }.register();
        }
        for socket in [&self.hook_socket, &self.admin.admin_socket] {
            // The error is ignored, because the next agent replaces a socket that is left behind.
            let _ = fs::remove_file(socket);
        }
        engine::stop(engine);
        tracing::info!(
            "stopped; every cgroup keeps its values, apart from boosts and derived burst and idle"
        );
    }

    fn read_disk(&self) -> anyhow::Result<FromDisk> {
        let boot = procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?;
        let (store, restored, store_problems) =
            Database::open(&self.state_dir, boot.trim(), self.history);
        let mut watcher =
            Watcher::new(&self.policy_dir).context("cannot watch the policy directory")?;
        let policies = watcher.read();
        Ok(FromDisk { store, restored, store_problems, watcher, policies })
    }

    fn config(&self, peers: &Peers) -> Config {
        let mode = plan::Mode {
            audit: self.mode == Mode::Audit,
            reports_runtime_values: self.runtime_values == RuntimeValues::Report,
            nri_direct_only: self.nri_direct_only,
            writes_tiers: self.tiers,
            is_stopping: false,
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
            max_protected: self.max_protected,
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
            hook_timeout: self.hook_timeout,
            max_containers: self.max_containers as usize,
            host_root: self.host.host_root.clone(),
            systemd_sockets: peers.dbus.clone(),
            rollout_settle: self.rollout_settle,
        }
    }
}

fn server() -> Server {
    Server::builder().max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
}

fn serve_hooks(
    engine: &Engine,
    calls: impl Stream<Item = io::Result<UnixStream>>,
) -> anyhow::Result<impl Future<Output = Result<(), tonic::transport::Error>>> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(hooks::DESCRIPTORS)
    };
    let hooks = Hooks(engine.clone());
    Ok(server()
        .add_service(hooks::runtime_hook_service_server::RuntimeHookServiceServer::new(hooks))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming(socket::bounded(calls, engine, Bound::HookConnections)))
}

/// Registers with the hook proxy, unless the node is restored. Returns whether it is registered.
fn register(engine: &Engine, registrar: &Registrar, warnings: &mut Vec<String>) -> bool {
    let registered = if engine.read(|state| state.context.mode().restores()) {
        registrar.withdraw().map(|()| false)
    } else {
        registrar.register()
    };
    registered.unwrap_or_else(|error| {
        warnings.push(format!("not registered with the hook proxy: {error}"));
        false
    })
}

/// An agent that has lost a thread would look healthy and do nothing, whereas a restart loses no state.
fn abort_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // The alarm ends the process if the report blocks, because nobody reads standard error.
        nix::unistd::alarm::set(3);
        LOG_BUFFER.drain();
        report_panic(panic);
        std::process::abort();
    }));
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
