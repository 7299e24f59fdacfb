//! The outcome of [`Client::restore`](crate::Client::restore).

use cgwarden_proto::admin::RestoreResponse;

/// What is still pending after a restore. The agent keeps retrying it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Incomplete {
    /// Some cgroup files cannot be written yet.
    #[error("some values cannot be put back yet; the agent keeps trying")]
    Values,
    /// systemd has not accepted the properties of these units yet.
    #[error("systemd has not taken the values of {} yet; the agent keeps trying", .0.join(", "))]
    SystemdUnits(Vec<String>),
}

/// Checks that a restore left nothing pending.
pub fn ensure_complete(response: &RestoreResponse) -> Result<(), Incomplete> {
    if !response.remaining.is_empty() {
        return Err(Incomplete::Values);
    }
    if !response.untold.is_empty() {
        return Err(Incomplete::SystemdUnits(response.untold.clone()));
    }
    Ok(())
}
