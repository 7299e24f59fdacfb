//! What the ledger keeps of changes that transition rules gate. The rules are in `claims/gates`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cgwarden_model::policy::Version;

use crate::clock::Time;

/// The version of each gated policy that counts for one running cgroup.
///
/// Versions are approved and not values, so that a percentage still follows a resize at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Approvals {
    pub versions: Vec<Version>,
    /// The policies whose latest version would change something, each with the names of the rule
    /// objects that it last listed.
    pub awaited: BTreeMap<Arc<str>, BTreeSet<String>>,
    /// The policies whose latest version changes nothing yet, but may once its claims can be
    /// resolved. This is not stored.
    pub dormant: Vec<Arc<str>>,
}

impl Approvals {
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty() && self.awaited.is_empty() && self.dormant.is_empty()
    }
}

/// One pod's change of one policy, from its PreCheck until its PostCheck. The pod counts as
/// unavailable meanwhile.
#[derive(Clone, Debug)]
pub struct Transition {
    /// The version before the change. A return to it needs no gate.
    pub before: Option<Version>,
    pub target: Option<Version>,
    /// The rule objects that the policy listed at the PreCheck.
    pub gates: BTreeSet<String>,
    /// Whether a process of the pod was OOM-killed since the change.
    pub has_failed: bool,
    pub is_reverted: bool,
    /// Since when all of the policy's settings have been in force. This is not stored.
    pub verified_at: Option<Time>,
}
