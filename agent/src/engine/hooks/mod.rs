//! Handles the runtime's events, whether they come from the hook proxy, NRI or CRI.
//!
//! [`handle`] is the way in. `pod.rs` and `container.rs` update the ledger, and `edit.rs` puts the
//! desired values into the replies to create and update requests.

mod container;
mod dispatch;
mod edit;
mod pod;
mod reply;
mod snapshot;

pub use self::{
    dispatch::{handle, handle_all},
    edit::withdraw_edits,
    reply::{HookError, HookReply},
};
