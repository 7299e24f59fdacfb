//! The components that the engine's threads share, under one lock. None of them does I/O.
//!
//! Each has private fields, and its methods take the other components that they need. A component
//! that gives work to a thread also owns the way to wake that thread.

mod components;
mod cri_queries;
mod denials;
mod documents;
mod journal;
mod locations;
mod lost_events;
mod oom_tracker;
mod policy_status;
mod readiness;
mod reclaims;
mod resolver;
mod rollouts;
mod schedule;
mod stalls;
mod systemd_sync;
mod wakeup;
mod work;

pub use self::{
    components::{PodObjects, State, object_of},
    cri_queries::CriRequest,
    denials::DenialChange,
    documents::DocumentSources,
    journal::Journal,
    locations::{Placement, WatchChange},
    oom_tracker::{KillReport, OomTracker},
    policy_status::{PolicyChange, describe_rivalry},
    reclaims::Reclaims,
    resolver::{CGROUPS_PER_LOCK, Resolver},
    rollouts::{Agenda, ReadinessGate},
    schedule::Schedule,
    wakeup::WorkerWakeup,
    work::{BackgroundJob, Job, Repaired, TimerKey, Work},
};
