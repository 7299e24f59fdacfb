//! The ways in which facts, policies and questions reach the engine. They only translate.

pub mod admin;
pub mod files;
pub mod hooks;
pub mod registration;
pub mod socket;
