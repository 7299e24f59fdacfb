//! The interfaces that cgwarden serves and calls.
#![allow(
    missing_docs,
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated code"
)]

/// Koordinator's `RuntimeHookService`.
pub mod hooks {
    tonic::include_proto!("runtime.v1alpha1");

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hooks"));
}

// The name by which the generated CRI code knows that package.
use hooks as v1alpha1;

/// A subset of the Container Runtime Interface.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// A subset of the Node Resource Interface's messages, and ttrpc's envelopes.
pub mod nri {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

/// The service behind the command line.
pub mod admin {
    tonic::include_proto!("cgwarden.v1");

    /// The encoded `FileDescriptorSet`.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin"));
}
