//! The gRPC interfaces that cgwarden serves, with their clients.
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

/// The service behind the command line.
pub mod admin {
    tonic::include_proto!("cgwarden.v1");

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin"));
}
