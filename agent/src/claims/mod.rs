//! Works out the desired value of each setting from the claims on it. This module does no I/O.
//!
//! [`sources`] has the ranked table of everything that can claim a setting. [`rank`] passes each
//! claim through the [`filters`] and picks the winner, and [`gates`] holds back changes that wait
//! for transition rules. [`resolve`] does all that for one cgroup of the ledger.

mod claim;
mod context;
mod cpusets;
#[cfg(test)]
mod example;
mod files;
mod filters;
pub mod gates;
#[cfg(test)]
mod koordinator_tests;
mod protection;
mod rank;
mod resolve;
mod sources;
#[cfg(test)]
mod tests;

pub use self::{
    claim::Inputs,
    context::{Conventions, NodeContext, NodeOptions},
    files::in_node_files,
    rank::rank,
    resolve::{desired_with, resolve},
};
