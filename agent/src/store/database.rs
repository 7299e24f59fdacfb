//! Opens the SQLite database, commits to it and queries it. Every call here can wait for the disk.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{SystemTime, UNIX_EPOCH},
};

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::{
    batch::Batch,
    error::{Error, FORMAT},
    history::{self, Filter},
    rows::{self, Restored},
};

pub(super) const FILE_NAME: &str = "state.db";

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

pub struct Database {
    writer: Mutex<Connection>,
    /// A second connection for queries and checkpoints, which must not delay a commit. A database in
    /// memory has none.
    reader: Option<Mutex<Connection>>,
    /// How many events are kept.
    pub history: u32,
}

impl Database {
    /// Opens the database in `directory`. If something is wrong with it, this returns a new one that
    /// works, and a message that says what happened.
    pub fn open(directory: &Path, boot: &str) -> Result<(Self, Restored, Option<String>), Error> {
        let path = directory.join(FILE_NAME);
        let failure = match Self::open_file(&path, boot) {
            Ok((database, restored)) => return Ok((database, restored, None)),
            Err(failure) => failure,
        };
        let problem = format!("cannot use {}: {failure}", path.display());
        if is_damage(&failure)
            && let Ok(kept) = set_aside(&path)
            && let Ok((database, restored)) = Self::open_file(&path, boot)
        {
            return Ok((
                database,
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
            // Closing a connection that may write would move a newer release's log into its file.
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

    /// Writes a batch in one transaction.
    pub(super) fn commit(&self, batch: &Batch) -> Result<(), Error> {
        let writer = self.writer();
        // rusqlite's own transactions would compile BEGIN and COMMIT anew each time.
        writer.prepare_cached("BEGIN")?.execute([])?;
        let committed = rows::write(&writer, batch)
            .and_then(|()| history::append(&writer, &batch.events, self.history))
            .and_then(|()| Ok(writer.prepare_cached("COMMIT")?.execute([])?));
        if !writer.is_autocommit() {
            writer.execute_batch("ROLLBACK")?;
        }
        committed.map(drop)
    }

    /// Returns the next matching events after the one at `cursor` as JSON, and moves the cursor past them.
    pub fn events(&self, filter: &Filter, cursor: &mut i64) -> Result<Vec<String>, Error> {
        history::events(&self.reader(), filter, cursor)
    }

    /// Returns the newest drift event of each file of a pod and its containers.
    pub fn last_drifts(&self, pod: &str) -> Result<Vec<serde_json::Value>, Error> {
        history::last_drifts(&self.reader(), pod)
    }

    pub(super) fn writer(&self) -> MutexGuard<'_, Connection> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn reader(&self) -> MutexGuard<'_, Connection> {
        self.reader.as_ref().unwrap_or(&self.writer).lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves the write-ahead log into the database file. This syncs, so it can take milliseconds.
    pub(super) fn checkpoint(&self) -> Result<(), Error> {
        let move_log = |connection: &Connection| {
            connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get::<_, i64>(1))
        };
        let pages = move_log(&self.reader())?;
        // The log only starts over once all of it has been moved. Under steady load that needs a
        // moment without commits, so a long log is moved with the writer locked.
        if pages > 4000 {
            move_log(&self.writer())?;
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
    let restored = rows::restore(&transaction, boot)?;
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
