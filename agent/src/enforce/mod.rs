//! The loop, behind one handle that takes a fact and returns the reply.
//!
//! All state is in one [`Core`] under one lock, which is never held across a cgroup write or a
//! commit. Workers take turns at waiting for kernel events, and the one that wakes does the repair
//! itself. A scribe thread logs and stores, so neither is on the way from an event to its write.

mod claims;
mod cluster;
mod collect;
mod core;
mod describe;
mod explain;
mod facts;
mod fairness;
mod floors;
mod inquiry;
mod lifecycle;
mod lifts;
mod locate;
mod observe;
mod oom;
mod pauses;
mod policies;
mod preview;
mod probes;
mod replies;
mod restore;
mod resync;
mod rollouts;
mod scribe;
#[cfg(test)]
mod simulation;
mod survey;
mod systemd;
mod target;
mod usage;
mod verify;
mod view;
mod worker;

use std::{
    io,
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, broadcast, watch};

pub use self::{
    claims::{ClaimRequest, Release},
    cluster::PodObjects,
    facts::{Answer, Refusal},
    inquiry::Inquiry,
    rollouts::{Agenda, Readiness},
    target::Denial,
};
use cgwarden_model::{
    event::{Event, Trigger},
    identity::{Name, PodUid},
    setting::File,
};

use self::{
    core::{Alarm, Core},
    policies::Sources,
    worker::Signals,
};
use crate::{
    cgroup::Tree,
    ledger::{Conventions, Links, Pause, Time, World},
    observer::Observer,
    report::Metrics,
    store::{Restored, Store},
};

/// How the engine behaves.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct Config {
    pub audit: bool,
    pub reports_runtime: bool,
    pub resync: Duration,
    pub gc_grace: Duration,
    pub linger: Duration,
    pub max_containers: usize,
    pub host_root: PathBuf,
    pub own_pod: Option<PodUid>,
    pub nri_direct_only: bool,
    pub has_kubernetes: bool,
    pub koordinator: Conventions,
    /// The pause that `--mode` sets, which `resume` cannot end.
    pub pause: Option<Pause>,
    /// The system bus.
    pub systemd_socket: Option<PathBuf>,
    /// How long a gated change is watched before its PostCheck.
    pub rollout_settle: Duration,
    /// The namespace of KubeDirector's system catalog.
    pub system_catalog: Arc<str>,
}

/// The handle that sources talk to.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    core: Mutex<Core>,
    config: Config,
    tree: Tree,
    store: Store,
    metrics: Metrics,
    signals: Signals,
    /// This and `systemd_bell` are waited on with `core`'s lock.
    scribe_bell: Condvar,
    systemd_bell: Condvar,
    inquiry_bell: Notify,
    gate_bell: Notify,
    /// Held while the policies are reloaded.
    sources: Mutex<Sources>,
    /// The events that a pod's owner should hear of.
    notices: broadcast::Sender<Event>,
    /// Ticks when events have been stored.
    history: watch::Sender<()>,
}

impl Engine {
    /// Nothing is enforced until [`Self::start`], so that the policies can be loaded first.
    pub fn new(
        config: Config,
        tree: Tree,
        observer: Box<dyn Observer>,
        store: Store,
        restored: Restored,
    ) -> io::Result<Self> {
        let Restored { ledger, catalog, cluster, pause } = restored;
        let sources = Mutex::new(Sources::restore(&catalog, config.has_kubernetes));
        let world = World {
            node: Arc::new(tree.node(catalog.devices().chain(ledger.devices()), &config.host_root)),
            catalog,
            audit: config.audit,
            reports_runtime: config.reports_runtime,
            own_pod: config.own_pod.clone(),
            cluster: Arc::new(Some(cluster).filter(|_| config.has_kubernetes).unwrap_or_default()),
            links: Links { kubernetes: config.has_kubernetes, ..Links::default() },
            koordinator: config.koordinator,
            pause: config.pause.or(pause),
            system_catalog: Arc::clone(&config.system_catalog),
            awaits_apps: config.has_kubernetes,
            skips_gates: config.audit,
        };
        Ok(Self(Arc::new(Shared {
            signals: Signals::new(&observer.descriptors())?,
            metrics: Metrics::new(observer.backend()),
            core: Mutex::new(Core {
                asked_pause: pause,
                ..Core::new(ledger, world, observer, tree.anchor_id(), &config)
            }),
            config,
            tree,
            store,
            scribe_bell: Condvar::new(),
            systemd_bell: Condvar::new(),
            inquiry_bell: Notify::new(),
            gate_bell: Notify::new(),
            sources,
            notices: broadcast::Sender::new(256),
            history: watch::Sender::new(()),
        })))
    }

    /// Starts the threads, which first verify everything that was restored.
    pub fn start(&self) -> io::Result<()> {
        self.prime();
        scribe::spawn(Arc::clone(&self.0))?;
        if let Some(socket) = &self.0.config.systemd_socket {
            systemd::spawn(Arc::clone(&self.0), socket.clone())?;
        }
        (0..worker::WORKERS).try_for_each(|_| worker::spawn(Arc::clone(&self.0)))
    }

    fn prime(&self) {
        let mut core = self.0.lock();
        core.resolve_all("the agent started");
        core.expire(now());
        core.unverified = core.ledger.unit_ids().into_iter().collect();
        core.rescan(Trigger::Sweep);
        core.timers.set(Alarm::Resync, Some(now() + self.0.config.resync));
    }

    /// Takes no more work, and stores what is unsaved. Every cgroup keeps its values.
    pub fn stop(&self) {
        self.0.lock().stopping = true;
        self.0.scribe_bell.notify_all();
        self.0.tell_events();
    }

    /// Logs a problem and enters it in the history.
    pub fn warn(&self, name: Name, message: String) {
        self.0.lock().warn(name, message);
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// OOM kills, and settings that are contested or cannot be met, from now on.
    pub fn notices(&self) -> broadcast::Receiver<Event> {
        self.0.notices.subscribe()
    }

    pub fn is_v1(&self, file: File) -> bool {
        self.0.lock().world.node.is_v1(file)
    }

    /// Changes whenever the history has grown.
    pub fn history_changes(&self) -> watch::Receiver<()> {
        self.0.history.subscribe()
    }
}

impl Shared {
    fn lock(&self) -> Locked<'_> {
        Locked { core: self.core.lock().unwrap_or_else(PoisonError::into_inner), shared: self }
    }
}

/// The locked [`Core`]. On release it wakes whichever threads now have something to do.
struct Locked<'a> {
    core: MutexGuard<'a, Core>,
    shared: &'a Shared,
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Self { core, shared } = self;
        core.sort_queue();
        if core.has_job() && !std::mem::replace(&mut core.worker_called, true) {
            shared.signals.call_worker();
        }
        let next = core.timers.next();
        if std::mem::replace(&mut core.alarm_set, next) != next {
            shared.signals.set_alarm(next);
        }
        if core.needs_scribe() {
            shared.scribe_bell.notify_one();
        }
        if std::mem::take(&mut core.rollouts.have_news) {
            shared.gate_bell.notify_one();
        }
        if !core.untold.is_empty() {
            shared.systemd_bell.notify_one();
        }
        if core.world.links.cri && !core.inquiry.is_empty() {
            shared.inquiry_bell.notify_one();
        }
    }
}

/// A point on the monotonic clock, in RFC 3339.
fn date(time: Time) -> String {
    let date = (SystemTime::now() + time).checked_sub(now()).unwrap_or(UNIX_EPOCH);
    humantime::format_rfc3339_seconds(date.max(UNIX_EPOCH)).to_string()
}

fn now() -> Time {
    #[cfg(test)]
    if let Some(time) = simulation::CLOCK.get() {
        return time;
    }
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock").into()
}
