//! Keeps systemd's copy of a cgroup's values in step, so that its rewrites put no old value back.
//!
//! This has a thread of its own: no repair waits for systemd, but that of the unit being told.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, PoisonError},
    thread,
    time::Duration,
};

use cgwarden_model::{
    identity::{ManagedId, Name},
    setting::{Curve, File, Node, Settings, systemd},
};

use super::{
    Shared,
    core::{Alarm, Core},
    now,
};
use crate::cgroup::systemd::{Error, Systemd};

const RETRY: Duration = Duration::from_secs(30);

pub fn spawn(shared: Arc<Shared>, socket: PathBuf) -> io::Result<()> {
    let mut systemd = Systemd::new(socket)?;
    let run = move || {
        let mut was_failing = false;
        while let Some((id, directory)) = shared.next_untold() {
            let failure = match shared.tell_systemd(&mut systemd, &id, &directory) {
                // The directory is only named like a unit, so systemd will not rewrite it.
                Err(Error::NoUnit) => {
                    shared.lock().note_told(&id);
                    None
                }
                told => told.err(),
            };
            shared.metrics.connected("systemd", failure.is_none());
            let was_failing = std::mem::replace(&mut was_failing, failure.is_some());
            let Some(error) = failure else { continue };
            let mut core = shared.lock();
            core.timers.set_by(Alarm::Systemd, now() + RETRY);
            if !was_failing {
                let message = format!(
                    "cannot set a unit's properties, so systemd may put old values back until they are repaired: {error}"
                );
                core.warn(Name::default(), message);
            }
        }
    };
    thread::Builder::new().name("cgwarden-dbus".into()).spawn(run).map(drop)
}

impl Core {
    /// The directory of a unit that is to be told now. The runtime has the word in a window.
    fn untold_directory(&self, id: &ManagedId) -> Option<&String> {
        let is_due = |unit: &&crate::ledger::Unit| {
            unit.is_untold && (unit.window.is_none() || matches!(id, ManagedId::Pod(_)))
        };
        self.ledger.unit(id).filter(is_due)?;
        self.levels(id).first().filter(|directory| Systemd::unit_of(directory).is_some())
    }

    /// The name of a unit whose properties may still differ from its files.
    pub fn untold_unit(&self, id: &ManagedId) -> Option<String> {
        self.ledger.unit(id).filter(|unit| self.has_systemd && unit.is_untold)?;
        Systemd::unit_of(self.levels(id).first()?).map(Into::into)
    }

    fn note_told(&mut self, id: &ManagedId) {
        if let Some(unit) = self.ledger.unit_mut(id) {
            unit.is_untold = false;
            self.ledger.mark_unsaved(id.clone());
        }
    }

    pub fn queue_for_systemd(&mut self, id: &ManagedId) {
        if self.has_systemd && self.untold_directory(id).is_some() {
            self.untold.insert(id.clone());
        }
    }
}

impl Shared {
    fn next_untold(&self) -> Option<(ManagedId, String)> {
        let mut core = self.core.lock().unwrap_or_else(PoisonError::into_inner);
        while !core.stopping {
            let Some(id) = core.untold.pop_first() else {
                core = self.systemd_bell.wait(core).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            if let Some(directory) = core.untold_directory(&id).cloned() {
                return Some((id, directory));
            }
        }
        None
    }

    fn tell_systemd(
        &self,
        systemd: &mut Systemd,
        id: &ManagedId,
        directory: &str,
    ) -> Result<(), Error> {
        let unit = Systemd::unit_of(directory).ok_or(Error::NoUnit)?;
        // Asked before the files are read, so that a resize in between is not undone.
        let held = systemd.properties(unit)?;
        let node = {
            let mut core = self.lock();
            // A verification that is under way queues the unit again when it ends.
            if core.untold_directory(id).is_none() || !core.queue.hold(id) {
                return Ok(());
            }
            core.telling = Some(id.clone());
            Arc::clone(&core.world.node)
        };
        let files = self.tree.values(directory, systemd::rewritten(&node));
        let changes = systemd::changes(&files, &held, node.page_size);
        let result = if changes.is_empty() { Ok(()) } else { systemd.set(unit, changes) };
        self.put_back(id, directory, &files, &node);

        let mut core = self.lock();
        core.telling = None;
        core.queue.done(id, now());
        if result.is_ok() {
            core.note_told(id);
        }
        result
    }

    /// Undoes what our call made systemd do to the files that it has no fitting property for.
    fn put_back(&self, id: &ManagedId, directory: &str, before: &Settings, node: &Node) {
        let is_container = matches!(id, ManagedId::Container(_));
        for (key, value) in before {
            let is_rounded = matches!(key.file, File::CpuMax | File::CfsQuota);
            // Kubelet may be resizing the pod just now.
            let is_ours = !systemd::has_property(key.file) || is_rounded && is_container;
            let found = is_ours.then(|| self.tree.read(directory, key));
            let Some(found) = found.as_ref().and_then(|found| found.value()) else { continue };
            let is_same_rate =
                key.file == File::CfsQuota || key.file.is_met(value, found, node.page_size);
            if found != value && (!is_rounded || is_same_rate) {
                // If a claim is on it, a failure shows in the next verification.
                let _ = self.tree.write(directory, key.file, &key.print(value, Curve::default()));
            }
        }
    }
}
