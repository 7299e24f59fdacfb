//! The periodic safety net.

use std::sync::Arc;

use cgwarden_model::event::Trigger;

use super::{Shared, core::Alarm, now, policies::MACHINE_CHANGED};

impl Shared {
    /// Reads the node anew, and verifies everything.
    pub(super) fn resync(&self) {
        let devices = self.lock().devices();
        let node = self.tree.node(devices.iter(), &self.config.host_root);

        let mut core = self.lock();
        if *core.world.node != node && core.devices() == devices {
            core.world.node = Arc::new(node);
            core.resolve_all(MACHINE_CHANGED);
        }
        core.rescan(Trigger::Sweep);
        core.inquiry.relist = true;
        core.scribe_called = true;
        core.timers.set(Alarm::Resync, Some(now() + self.config.resync));
    }
}
