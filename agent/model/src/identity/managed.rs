//! The id of any cgroup that the agent manages.

use super::{
    id::{ContainerId, PodUid},
    tier::TierPath,
};

/// The id of a cgroup that the agent manages.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ManagedId {
    /// The QoS tier with this directory.
    Tier(TierPath),
    /// The pod with this uid.
    Pod(PodUid),
    /// The container with this id.
    Container(ContainerId),
}
