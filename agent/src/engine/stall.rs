//! The stall thread. It sleeps until the kernel says that a cgroup has hit its `memory.high`, then
//! takes samples, and has the value lifted if they show a stall.

use std::{collections::HashMap, io, os::fd::AsFd, sync::Arc, thread, time::Duration};

use cgwarden_model::{
    event::Detail,
    identity::ManagedId,
    setting::{File, Limit},
};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};

use super::{Engine, read, state::State};
use crate::{
    cgroup::{ManagedDir, MemoryEvents, Tree, counters},
    clock::Time,
    ledger::{Lift, Managed},
    plan::stall::{self, Sample, StallDetector, Verdict},
    queue::Timers,
};

/// A cgroup that the kernel cannot notify about is sampled this often.
const FALLBACK_INTERVAL: Duration = Duration::from_secs(5);

struct StallGuard {
    engine: Engine,
    events: MemoryEvents<ManagedId>,
    watches: HashMap<ManagedId, Watch>,
    timers: Timers<ManagedId>,
    has_warned: bool,
}

struct Watch {
    dir: ManagedDir,
    detector: StallDetector,
    /// Whether the timer is for listening again. Otherwise it is for a sample.
    listens_next: bool,
}

pub fn spawn(engine: Engine) -> io::Result<()> {
    let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
    engine.update(|state, _| state.stalls.set_wakeup(Arc::clone(&wakeup)));
    let (watches, timers) = (HashMap::new(), Timers::default());
    let mut guard =
        StallGuard { engine, events: MemoryEvents::default(), watches, timers, has_warned: false };
    let run = move || {
        loop {
            // The counter is empty after any other kind of wake-up.
            let _ = wakeup.read();
            guard.take_changes();
            for id in guard.events.take() {
                guard.sample(&id);
            }
            while let Some(id) = guard.timers.take_due(guard.engine.clock().now()) {
                if guard.watches.get(&id).is_some_and(|watch| watch.listens_next) {
                    guard.listen(&id);
                } else {
                    guard.sample(&id);
                }
            }
            guard.wait(&wakeup);
        }
    };
    thread::Builder::new().name("cgwarden-stall".into()).spawn(run).map(drop)
}

impl StallGuard {
    fn wait(&self, wakeup: &EventFd) {
        // Rounding up keeps the poll from returning just before the timer is due.
        let left = self.timers.next().map(|due| due.saturating_sub(self.engine.clock().now()));
        let timeout = left.map_or(PollTimeout::NONE, |left| {
            PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX)
        });
        let descriptors = [wakeup.as_fd()].into_iter().chain(self.events.descriptor());
        let mut polled: Vec<_> =
            descriptors.map(|one| PollFd::new(one, PollFlags::POLLIN)).collect();
        // An interrupted poll is only an early wake-up.
        let _ = poll(&mut polled, timeout);
    }

    fn take_changes(&mut self) {
        for (id, dir) in self.engine.update(|state, _| state.stalls.take_changes()) {
            self.events.cancel(&id);
            self.timers.set(id.clone(), None);
            self.watches.remove(&id);
            if let Some(dir) = dir {
                let watch = Watch { dir, detector: StallDetector::default(), listens_next: true };
                self.watches.insert(id.clone(), watch);
                self.listen(&id);
            }
        }
    }

    fn listen(&mut self, id: &ManagedId) {
        let Some(watch) = self.watches.get_mut(id) else { return };
        match self.events.listen_once(self.engine.tree(), &watch.dir, id) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                watch.listens_next = false;
                self.timers.set(id.clone(), Some(self.engine.clock().now() + FALLBACK_INTERVAL));
                if !std::mem::replace(&mut self.has_warned, true) {
                    let message = format!(
                        "cannot watch memory.events, so stalls are found by polling: {error}"
                    );
                    self.engine.warn(self.engine.read(|state| state.ledger.name(id)), message);
                }
            }
            _ => {}
        }
    }

    fn sample(&mut self, id: &ManagedId) {
        let Some(watch) = self.watches.get_mut(id) else { return };
        let (tree, now) = (self.engine.tree().caching(&watch.dir), self.engine.clock().now());
        let sample = read_sample(&tree, &watch.dir).unwrap_or_default();
        let next: Time = match watch.detector.take(sample, now) {
            Verdict::ListenAt(time) => {
                watch.listens_next = true;
                return self.timers.set(id.clone(), Some(time));
            }
            Verdict::SampleAt(time) => time,
            Verdict::Stalled { pressure } => {
                let has_max = has_memory_max(&tree, &watch.dir, id);
                self.engine.update(|state, _| report(state, id, sample, pressure, has_max));
                now + FALLBACK_INTERVAL
            }
        };
        watch.listens_next = false;
        self.timers.set(id.clone(), Some(next));
    }
}

/// Returns `None` if the cgroup is gone, or has no `memory.high`.
fn read_sample(tree: &Tree, dir: &str) -> Option<Sample> {
    let high = tree.value(dir, &File::MemoryHigh.into())?.limit()?.amount()?;
    let usage = tree.usage(dir, File::MemoryHigh)?;
    if usage <= high {
        return Some(Sample { high, usage, ..Sample::default() });
    }
    Some(Sample {
        high,
        usage,
        clean_cache: tree.clean_cache_with_mapped(dir)?,
        waited: counters::time_waited_for_memory(tree, dir),
        high_events: counters::memory_event(tree, dir, "high")?,
    })
}

fn has_memory_max(tree: &Tree, dir: &str, id: &ManagedId) -> bool {
    let pod = read::parents(dir).next().filter(|_| matches!(id, ManagedId::Container(_)));
    let limit = |dir| tree.value(dir, &File::MemoryMax.into())?.limit();
    [dir].into_iter().chain(pod).filter_map(limit).any(|limit| limit != Limit::Max)
}

fn report(state: &mut State, id: &ManagedId, sample: Sample, pressure: Option<u64>, has_max: bool) {
    let State { ledger, context, schedule, journal, stalls, .. } = state;
    let Some(in_pod) = ledger.get(id).and_then(Managed::in_pod) else { return };
    let Some(winner) = stall::claim_that_can_stall(in_pod.cgroup()) else { return };
    let reason = stall::reason_to_keep_high(in_pod, winner, has_max, context.mode());
    let detail = Detail::Stall {
        high: sample.high,
        usage: sample.usage,
        pressure,
        manager: winner.manager.to_string(),
        action: if reason.is_some() { "reported" } else { "lifted" },
        reason: reason.map(Into::into),
    };
    let name = in_pod.managed().name();
    stalls.count(&name);
    journal.report(name, detail);
    if reason.is_none()
        && let Some(mut cgroup) = ledger.edit_cgroup(id)
    {
        cgroup.lift.set(Some(Lift::Due));
        cgroup.invalidate_readings();
        schedule.enqueue(id).all = true;
    }
}
