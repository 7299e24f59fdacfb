//! The objects through which a cluster of agents is run: `CgroupNode`, a policy's status, and
//! `CgroupOverride`.
//!
//! The doc comments on the types that derive `JsonSchema`, and on their fields, are the
//! descriptions in the CRDs.

mod crd;
mod overrides;
mod report;
mod status;

pub use self::{
    crd::{NODES, OVERRIDES, POLICIES, RESOURCES, Resource, definitions},
    overrides::{OverrideResult, OverrideSpec, OverrideStatus},
    report::{Example, NodeReport, ObserverReport, PolicyReport, Verdict},
    status::{Condition, PolicyStatus, Truth},
};
