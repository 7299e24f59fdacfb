//! The claims that Koordinator's labels and annotations make. They replace koordlet's runtime
//! hooks.

mod batch;
mod intent;
mod qos;
mod rules;
mod topology;
mod view;

pub(super) use self::intent::Intent;
pub use self::{
    topology::{Pool, Topology},
    view::{Koordinator, Member},
};
