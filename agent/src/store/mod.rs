//! The state and the history, in SQLite.
//!
//! A commit goes to the write-ahead log without a sync. That survives `kill -9`, and after a power
//! cut the containers are gone anyway. Only the store thread commits, so a slow disk delays no
//! thread that answers the runtime or repairs a cgroup.

mod batch;
mod database;
mod error;
mod file;
mod format1;
mod history;
mod queries;
mod rows;
#[cfg(test)]
mod tests;
mod thread;

#[cfg(test)]
pub use self::tests::as_after_restart;
pub use self::{
    batch::Batch,
    database::Database,
    error::Error,
    history::Filter,
    rows::Restored,
    thread::{Commit, CommitReport, NotStored, Store},
};
