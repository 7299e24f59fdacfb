//! The worker threads. They all wait for kernel events, and the one that wakes does the work itself.

use std::{io, thread};

use cgwarden_model::{event::Trigger, identity::ManagedId};

use super::{
    denial, end, expiry, flush,
    handle::Engine,
    observe, oom, policies,
    reconcile::{self, Runner},
    repair,
    state::{BackgroundJob, Job, State, TimerKey},
    watches,
};
use crate::{clock::Time, store::Commit};

pub const WORKERS: usize = 3;

pub fn spawn(engine: Engine) -> io::Result<()> {
    let run = move || {
        let wakeup = engine.read(|state| state.schedule.wakeup());
        let mut worker = Worker { engine: engine.clone(), is_replaced: false };
        while !worker.is_replaced {
            match run_one_job(&engine, &mut worker) {
                Round::Worked => {}
                Round::Idle => wakeup.wait(),
                Round::Stopped => return,
            }
        }
    };
    thread::Builder::new().name("cgwarden-work".into()).spawn(run).map(drop)
}

struct Worker {
    engine: Engine,
    /// Whether a new thread has taken this one's place, so that this one ends after its job.
    is_replaced: bool,
}

impl Runner for Worker {
    fn wait_for(&mut self, commit: Commit) -> bool {
        flush::wait_for(&self.engine, commit, self.engine.config().hook_timeout).is_ok()
    }

    fn spawn_replacement(&mut self, id: &ManagedId) {
        self.engine.update(|state, now| state.schedule.release_seat(id, now));
        self.is_replaced = self.is_replaced || spawn(self.engine.clone()).is_ok();
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Round {
    Worked,
    Idle,
    Stopped,
}

/// Takes in the kernel's events and the timers that are due, and then does one job.
pub fn run_one_job(engine: &Engine, runner: &mut impl Runner) -> Round {
    let (job, ready) = observe::poll_then(engine, |state, now| {
        while let Some(timer) = state.schedule.take_due_timer(now) {
            fire(state, timer, now);
        }
        let job = state.schedule.take_job(&state.ledger, now);
        let Some(Job::Reconcile(id, work)) = &job else {
            // Setting a timer takes a system call, so a reconcile does it after its repair.
            state.lost_events.schedule_check(&mut state.schedule, now);
            return (job, None);
        };
        let ready = repair::look_up(state, id, work, now);
        (job, ready)
    });
    match job {
        Some(Job::Reconcile(id, work)) => match ready {
            Some(ready) => repair::repair(engine, &id, work, ready, runner),
            None => reconcile::reconcile(engine, &id, work, runner),
        },
        Some(Job::Background(job)) => run_background_job(engine, job),
        Some(Job::Stop) => return Round::Stopped,
        None => return Round::Idle,
    }
    Round::Worked
}

/// Acts on a timer that is due. Anything that needs I/O becomes a background job.
fn fire(state: &mut State, timer: TimerKey, now: Time) {
    let State { ledger, locations, schedule, oom, cri, systemd, .. } = state;
    match timer {
        TimerKey::Reconcile(id) => _ = schedule.enqueue(&id),
        TimerKey::Leftovers => schedule.push(BackgroundJob::RemoveLeftovers),
        TimerKey::AttributeKills => oom.attribute_kills(ledger, schedule, now),
        TimerKey::CountLostEvents => schedule.push(BackgroundJob::CountLostEvents),
        TimerKey::CollectMergedWrites => schedule.push(BackgroundJob::CollectMergedWrites),
        TimerKey::UpdateDenial => schedule.push(BackgroundJob::UpdateDenial),
        TimerKey::ForgetEnded => end::forget_ended(ledger, schedule, oom, now),
        TimerKey::Resync => schedule.push(BackgroundJob::Resync),
        TimerKey::OperatorExpiry => expiry::expire(&mut state.resolver(now)),
        TimerKey::ClaimExpiry(id) => _ = state.resolver(now).resolve(&id, "a claim expired"),
        TimerKey::ListUnknownContainers => cri.list_unknown(),
        TimerKey::QueryAllContainers => cri.query_all(),
        TimerKey::RetrySystemd => systemd.retry(ledger),
        TimerKey::RetryWatches => {
            locations.retry_failed_watches();
            schedule.push(BackgroundJob::UpdateWatches);
        }
        TimerKey::RefreshNode => schedule.push(BackgroundJob::RefreshNode),
        TimerKey::RetryQueue => schedule.retry_rejected(now),
    }
}

fn run_background_job(engine: &Engine, job: BackgroundJob) {
    match job {
        BackgroundJob::ReportKill => oom::report_next_kill(engine),
        BackgroundJob::RemoveLeftovers => end::remove_leftovers(engine),
        BackgroundJob::CountLostEvents => observe::count_lost_events(engine),
        BackgroundJob::CollectMergedWrites => observe::collect_merged_writes(engine),
        BackgroundJob::UpdateDenial => denial::update_program(engine),
        BackgroundJob::Resync => resync(engine),
        BackgroundJob::RefreshNode => policies::refresh_node(engine),
        BackgroundJob::UpdateWatches => watches::update_watches(engine),
        BackgroundJob::Resolve => engine.finish_resolving(),
        BackgroundJob::HealthCheck(waiter) => drop(waiter),
    }
}

/// Reads the machine's facts again and reconciles everything, in case an event was missed.
fn resync(engine: &Engine) {
    policies::refresh_node(engine);
    engine.update(|state, now| {
        state.schedule.rescan(&state.ledger, Trigger::Sweep);
        state.schedule.set_timer(TimerKey::Resync, Some(now + engine.config().resync));
        denial::look_again(state, now);
        state.cri.list_unknown();
        state.journal.wake();
    });
}
