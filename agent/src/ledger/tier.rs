//! The record of a QoS tier. The ledger only has such records once the agent has run with `--tiers`.

use cgwarden_model::identity::TierPath;

use super::cgroup::CgroupState;

#[derive(Debug)]
pub struct Tier {
    pub path: TierPath,
    pub cgroup: CgroupState,
}
