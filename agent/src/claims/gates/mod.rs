//! Holds back a policy's changes to running pods until its transition rules have passed.
//!
//! [`approval`] decides which version of a gated policy counts for a cgroup, and [`transition`]
//! moves a pod through the stages of a change. The `gate` module evaluates the rules themselves.

mod approval;
mod transition;

pub(super) use self::approval::{approve_harmless_versions, rank_with_awaited};
pub use self::{
    approval::{approve_before_gating, devices_of_old_versions},
    transition::{Phase, RolloutStep, advance, pass_check},
};
