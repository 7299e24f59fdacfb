//! Finds the containers that would gain from a policy or a change to their Pod, for `cgwarden advise`.
//! This module does no I/O.

mod cpu;
mod facts;
mod memory;
mod remedy;
mod report;
#[cfg(test)]
mod tests;

pub use self::{
    facts::{Cpu, Facts, Incident, Reclaim, Running, Throttling},
    report::report,
};
