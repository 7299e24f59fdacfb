//! What can go wrong with the database.

/// SQLite's `user_version`. A change to the tables or to a record in `format1` needs a new number
/// and a migration, unless it only adds a field that has a default.
pub const FORMAT: i64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("a stored record is damaged: {0}")]
    Record(#[from] serde_json::Error),
    #[error("it has format {0}, and this version reads up to {FORMAT}")]
    Newer(i64),
}
