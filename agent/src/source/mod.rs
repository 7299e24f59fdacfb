//! The agent's peers: the hook proxy, NRI, CRI, the Kubernetes API and the policy files, and the
//! thread that evaluates transition rules.

pub mod awaited_socket;
mod call;
pub mod cri;
pub mod files;
pub mod gates;
pub mod hooks;
pub mod kubernetes;
pub mod machine;
pub mod nri;
pub mod registration;
pub mod socket;
mod wire;
