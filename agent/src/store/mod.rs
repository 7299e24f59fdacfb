//! State and history in SQLite.
//!
//! A commit goes to the write-ahead log without a sync. That survives `kill -9`, and after a power
//! cut the containers are gone anyway.

mod history;
mod state;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{SystemTime, UNIX_EPOCH},
};

use rusqlite::{Connection, ErrorCode, OpenFlags};

pub use self::{
    history::Filter,
    state::{Batch, Restored},
};

/// SQLite's `user_version`. A change to the tables or to a stored record's JSON needs a new number
/// and a migration, unless it only adds a field that has a default.
const FORMAT: i64 = 1;
const FILE_NAME: &str = "state.db";

const SCHEMA: &str = "
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE pods (uid TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE containers (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY,
        time INTEGER NOT NULL,
        type TEXT NOT NULL,
        namespace TEXT,
        pod TEXT,
        container TEXT,
        uid TEXT,
        id TEXT,
        record TEXT NOT NULL
    );
    CREATE INDEX drift_by_pod ON events (uid) WHERE type = 'drift';
";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("a stored record is damaged: {0}")]
    Record(#[from] serde_json::Error),

    #[error("it has format {0}, and this version reads up to {FORMAT}")]
    Newer(i64),
}

pub struct Store {
    writer: Mutex<Connection>,
    /// For queries and checkpoints, which must not hold up a hook. `None` in memory.
    reader: Option<Mutex<Connection>>,
    /// How many events are kept.
    pub history: u32,
}

/// The right to commit. Take it before collecting a [`Batch`], so that batches land in order.
pub struct Writer<'a>(MutexGuard<'a, Connection>, u32);

impl Store {
    /// Opens the database in `directory`. Whatever is wrong with it, the agent gets one that works,
    /// and a message that says what happened.
    pub fn open(directory: &Path, boot: &str) -> Result<(Self, Restored, Option<String>), Error> {
        let path = directory.join(FILE_NAME);
        let failure = match Self::open_file(&path, boot) {
            Ok((store, restored)) => return Ok((store, restored, None)),
            Err(failure) => failure,
        };
        let problem = format!("cannot use {}: {failure}", path.display());
        if is_damage(&failure)
            && let Ok(kept) = set_aside(&path)
            && let Ok((store, restored)) = Self::open_file(&path, boot)
        {
            return Ok((
                store,
                restored,
                Some(format!("{problem}; it is kept as {} and a new one was made", kept.display())),
            ));
        }
        let mut connection = Connection::open_in_memory()?;
        let restored = prepare(&mut connection, boot)?;
        let message = format!(
            "{problem}; it is left as it is, and nothing is stored until the agent restarts"
        );
        Ok((
            Self { writer: Mutex::new(connection), reader: None, history: u32::MAX },
            restored,
            Some(message),
        ))
    }

    fn open_file(path: &Path, boot: &str) -> Result<(Self, Restored), Error> {
        if path.exists() {
            // Closing a connection that may write would fold a newer release's log into its file.
            format_of(&Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?)?;
        }
        let mut writer = Connection::open(path)?;
        writer.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = 4194304; PRAGMA cache_size = -256;",
        )?;
        let restored = prepare(&mut writer, boot)?;
        let reader = Connection::open(path)?;
        reader.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;")?;
        Ok((
            Self {
                writer: Mutex::new(writer),
                reader: Some(Mutex::new(reader)),
                history: u32::MAX,
            },
            restored,
        ))
    }

    pub fn writer(&self) -> Writer<'_> {
        Writer(self.writer.lock().unwrap_or_else(PoisonError::into_inner), self.history)
    }

    fn reader(&self) -> MutexGuard<'_, Connection> {
        self.reader.as_ref().unwrap_or(&self.writer).lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Folds the log into the file. This syncs, so it can take milliseconds.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let fold = |connection: &Connection| {
            connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get::<_, i64>(1))
        };
        let pages = fold(&self.reader())?;
        // The log only starts over once all of it is folded, which under steady load takes a pause.
        if pages > 4000 {
            fold(&self.writer().0)?;
        }
        Ok(())
    }
}

fn format_of(connection: &Connection) -> Result<i64, Error> {
    match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        format @ ..=FORMAT => Ok(format),
        format => Err(Error::Newer(format)),
    }
}

fn prepare(connection: &mut Connection, boot: &str) -> Result<Restored, Error> {
    let transaction = connection.transaction()?;
    if format_of(&transaction)? == 0 {
        transaction.execute_batch(SCHEMA)?;
        transaction.pragma_update(None, "user_version", FORMAT)?;
    }
    let restored = state::restore(&transaction, boot)?;
    transaction.commit()?;
    Ok(restored)
}

fn is_damage(error: &Error) -> bool {
    match error {
        Error::Sqlite(error) => matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        ),
        Error::Record(_) => true,
        Error::Newer(_) => false,
    }
}

/// Renames the database and its log, and returns the new name.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let stamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
    let kept = path.with_file_name(format!("damaged-{stamp}.db"));
    for extension in ["db", "db-wal", "db-shm"] {
        let part = path.with_extension(extension);
        if part.exists() {
            fs::rename(part, kept.with_extension(extension))?;
        }
    }
    Ok(kept)
}

#[cfg(test)]
mod tests;
