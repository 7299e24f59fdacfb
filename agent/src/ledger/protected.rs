//! Adds up the `memory.min` that claims have been granted on this node.

use std::collections::BTreeSet;

use cgwarden_model::identity::PodUid;

#[derive(Debug, Default)]
pub struct ProtectedMemory {
    total: u64,
    /// The pods that have asked for more than there was room for.
    waiting: BTreeSet<PodUid>,
    /// Whether the total has fallen since the waiting pods were last taken.
    has_fallen: bool,
}

impl ProtectedMemory {
    /// Returns the sum of all grants, in bytes.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn replace(&mut self, old: u64, new: u64) {
        self.total = self.total.saturating_sub(old).saturating_add(new);
        self.has_fallen |= new < old;
    }

    pub fn add_waiting(&mut self, uid: &PodUid) {
        self.waiting.insert(uid.clone());
    }

    pub(super) fn forget(&mut self, uid: &PodUid) {
        self.waiting.remove(uid);
    }

    /// Returns the waiting pods if there is more room than when they asked.
    pub fn take_waiting(&mut self) -> Vec<PodUid> {
        if std::mem::take(&mut self.has_fallen) {
            std::mem::take(&mut self.waiting).into_iter().collect()
        } else {
            Vec::new()
        }
    }
}
