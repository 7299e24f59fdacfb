//! The interfaces that cgwarden serves and calls.
//!
//! [`frames`] is NRI's transport. The other modules are generated from the `.proto` files.

pub mod frames;

/// Koordinator's `RuntimeHookService`.
#[allow(
    missing_docs,
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]
pub mod hooks {
    tonic::include_proto!("runtime.v1alpha1");

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hooks"));
}

// The generated CRI code refers to the `hooks` package by this name.
use hooks as v1alpha1;

/// A subset of the Container Runtime Interface.
#[allow(
    missing_docs,
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// A subset of the Node Resource Interface's messages, and ttrpc's envelopes.
#[allow(
    missing_docs,
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]
pub mod nri {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

/// The service behind the command line.
#[allow(
    missing_docs,
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]
pub mod admin {
    tonic::include_proto!("cgwarden.v1");

    /// The encoded `FileDescriptorSet`.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin"));
}
