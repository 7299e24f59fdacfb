//! Loads the kernel programs of `agent-ebpf` and attaches them, one [`Feature`] at a time.
//!
//! The compiled programs are checked in as `observer.o`. Start at [`Loader`].

mod btf;
mod error;
mod feature;
mod kernel;
mod loader;
mod pins;
mod programs;

pub use self::{
    error::{Error, KERNEL_BTF},
    feature::{Feature, FeatureResult, Mechanism, ProgramResult},
    loader::{Loader, Options},
    pins::{EarlierPins, PinDir},
    programs::Programs,
};
