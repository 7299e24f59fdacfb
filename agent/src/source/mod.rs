//! The ways in which facts, policies and questions reach the engine, and the gatekeeper that asks
//! transition rules.

pub mod admin;
mod call;
pub mod cri;
pub mod files;
pub mod gates;
pub mod hooks;
pub mod kubernetes;
pub mod nri;
pub mod registration;
pub mod socket;
mod wire;
