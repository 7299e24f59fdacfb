//! What the engine wants to know from the runtime, and whether it can hear from it.

use std::{collections::BTreeSet, time::Duration};

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, Name},
};

use super::{
    Engine,
    core::{Alarm, Core},
    now,
};
use crate::ledger::Time;

/// By then a container that is starting is listed as running.
pub(super) const ASK_AFTER: Duration = Duration::from_secs(2);

/// The questions that wait for the CRI client.
#[derive(Debug, Default)]
pub struct Inquiry {
    /// The containers whose values may have changed.
    pub containers: BTreeSet<ContainerId>,
    /// Whether a container that we do not know of may be running.
    pub relist: bool,
    /// Whether any container's values may have changed.
    pub all: bool,
}

impl Inquiry {
    pub(super) fn is_empty(&self) -> bool {
        self.containers.is_empty() && !self.relist && !self.all
    }
}

impl Engine {
    /// Ends when there may be something to ask.
    pub async fn inquiry_waits(&self) {
        self.0.inquiry_bell.notified().await;
    }

    /// The time goes with the answers, in [`crate::ledger::Via::Cri`].
    pub fn take_inquiry(&self) -> (Inquiry, Time) {
        (std::mem::take(&mut self.0.lock().inquiry), now())
    }

    /// Whether a container is tracked, or was until lately.
    pub fn knows(&self, id: &ContainerId) -> bool {
        let ledger = &self.0.lock().ledger;
        ledger.container(id.as_str()).is_some() || ledger.ended(id.as_str()).is_some()
    }

    /// Has every container's values asked for, because the runtime did not answer in time.
    pub fn ask_later(&self) {
        self.0.lock().timers.set_by(Alarm::Ask { all: true }, now() + ASK_AFTER);
    }

    /// Whether no container is tracked.
    pub fn is_fresh(&self) -> bool {
        self.0.lock().ledger.containers().len() == 0
    }

    pub fn hears_nri(&self) -> bool {
        self.0.lock().world.links.nri
    }

    pub fn set_has_cri(&self, has_cri: bool) {
        self.0.lock().world.links.cri = has_cri;
    }

    /// The agent is not ready while this is an error, which says why the plugin is not connected.
    pub fn set_nri(&self, state: Result<(), String>) {
        self.0.metrics.connected("nri", state.is_ok());
        let mut core = self.0.lock();
        let was_connected = std::mem::replace(&mut core.world.links.nri, state.is_ok());
        match &state {
            Ok(()) => core.catch_up(),
            Err(why) if was_connected => {
                core.inquiry.relist = true;
                core.warn(Name::default(), format!("lost the connection to NRI: {why}"));
            }
            Err(_) => {}
        }
        core.nri_problem = state.err();
    }
}

impl Core {
    /// For when the runtime's events may have been missed.
    fn catch_up(&mut self) {
        self.inquiry.all = true;
        self.rescan(Trigger::Sweep);
    }
}
