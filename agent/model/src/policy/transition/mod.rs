//! Kuperator's `PodTransitionRule`. Where Kuperator's manual and code differ, this follows the manual.

mod rules;
mod spec;
mod webhook;

pub use self::{
    rules::{Availability, Count, Rule, Stage, Test, TransitionRules},
    webhook::{Endpoint, Parameter, Poll, Webhook},
};
