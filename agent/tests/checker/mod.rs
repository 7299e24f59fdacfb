//! A small static analysis of Rust sources, for the rules in `structure.rs`.

mod parse;
mod resolve;
pub mod rules;
mod samples;
mod syntax;

pub use self::parse::{Crate, Sources};
