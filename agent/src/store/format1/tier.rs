//! A value in the `meta` table whose key is `tier/` and a tier's directory.

use cgwarden_model::identity::TierPath;
use serde::{Deserialize, Serialize};

use super::cgroup::CgroupRecord;
use crate::ledger::Tier;

#[derive(Serialize, Deserialize)]
pub struct TierRecord {
    path: String,
    cgroup: CgroupRecord,
}

impl From<&Tier> for TierRecord {
    fn from(Tier { path, cgroup }: &Tier) -> Self {
        Self { path: path.as_str().into(), cgroup: cgroup.into() }
    }
}

impl TierRecord {
    /// Returns `None` if the path is not that of a tier.
    pub fn parse(self) -> Option<Tier> {
        Some(Tier { path: TierPath::new(&self.path)?, cgroup: self.cgroup.into() })
    }
}
