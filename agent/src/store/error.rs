//! What can go wrong with the database.

use std::io;

use rusqlite::ErrorCode;

/// SQLite's `user_version`. A change to the tables or to a record in `format1` needs a new number
/// and a migration, unless it only adds a field that has a default.
pub const FORMAT: i64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has format {0}, and this version reads up to {FORMAT}")]
    Newer(i64),
    #[error("its files have been deleted")]
    Deleted,
    #[error("the disk does not answer in time")]
    Slow,
}

impl Error {
    pub(super) fn is_damage(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        )
    }
}
