//! Kubernetes's `FlowSchema` and `PriorityLevelConfiguration`, applied to the agent's own work.

mod level;
mod request;
mod schema;
#[cfg(test)]
mod tests;

pub use self::{
    level::{Limits, PriorityLevel, Queuing},
    request::{Class, Request},
    schema::FlowSchema,
};
