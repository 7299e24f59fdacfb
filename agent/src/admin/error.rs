//! Why a command was not carried out.

use cgwarden_model::setting::Invalid;

use crate::store::NotStored;

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    /// The target does not name exactly one pod or container.
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// Another manager claims a setting at another value.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Refused(String),
    #[error(
        "the change is in force but not stored, so a restart of the agent would lose it: {0}; \
         the agent tries to store it again every second"
    )]
    NotStored(#[from] NotStored),
}
