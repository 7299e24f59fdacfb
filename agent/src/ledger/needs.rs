//! What the claims on a cgroup need of its parent to have their effect.

use cgwarden_model::setting::{BySetting, Limit};

/// The parent's derived claims are worked out from these. The keys are cgroup v2 names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub enforced: BySetting<Need>,
    /// What the claims would need if the audited ones were enforced too.
    pub if_enforced: BySetting<Need>,
}

/// A value that only has its effect if the parent follows. A CPU limit is for the default period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub amount: Limit,
    /// For a limit, the one that the runtime asked for. The parent's own limit has room for that.
    pub requested: Limit,
}

impl Needs {
    pub(super) const NONE: &'static Self =
        &Self { enforced: BySetting::new(), if_enforced: BySetting::new() };
}

impl Need {
    /// Returns by how much a parent with this limit has to grow.
    pub fn gain(self, parent: Limit) -> Limit {
        self.amount.minus(self.requested.min(parent)).unwrap_or(Limit::At(0))
    }
}
