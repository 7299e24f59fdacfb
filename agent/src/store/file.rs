//! Opens the database file, and replaces one that is damaged. Every call here can wait for the disk.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags, config::DbConfig, params_from_iter, types::Value};

use super::{
    error::{Error, FORMAT},
    rows,
};

pub(super) const FILE_NAME: &str = "state.db";

pub(super) const SCHEMA: &str = "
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

/// How long to wait for another process that has locked the database.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection to a database file that can be written.
pub(super) struct Writable {
    pub connection: Connection,
    log: File,
}

impl Writable {
    /// Opens the file or creates it, and drops what an earlier boot has left.
    pub fn open(path: &Path, boot: &str) -> Result<Self, Error> {
        if path.exists() {
            // Closing a connection that may write would move a newer release's log into its file.
            format_of(&open_read_only(path)?)?;
        }
        let mut connection = connect(path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = 3145728;",
        )?;
        let transaction = connection.transaction()?;
        if format_of(&transaction)? == 0 {
            transaction.execute_batch(SCHEMA)?;
            transaction.pragma_update(None, "user_version", FORMAT)?;
        }
        rows::begin_boot(&transaction, boot)?;
        transaction.commit()?;
        Ok(Self { connection, log: File::options().write(true).open(log_path(path))? })
    }

    pub fn second_connection(&self, path: &Path) -> Result<Self, Error> {
        Ok(Self { connection: connect(path)?, log: self.log.try_clone()? })
    }

    /// Blocks while the file system is frozen. Call it before each use of the connection.
    ///
    /// SQLite would block in a page fault on its mapped index instead. Before Linux 6.6 that holds
    /// the lock of the whole address space, and soon stops every other thread. An empty write
    /// waits for the same thaw, and holds nothing.
    pub fn wait_for_thaw(&self) {
        // A failure shows again in SQLite's own write.
        let _ = (&self.log).write(&[]);
    }

    /// Returns the size of the write-ahead log, and fails if the log has been deleted.
    pub fn log_size(&self) -> Result<u64, Error> {
        let metadata = self.log.metadata()?;
        if metadata.nlink() == 0 { Err(Error::Deleted) } else { Ok(metadata.len()) }
    }

    /// Moves the write-ahead log into the database file. This syncs, so it can take milliseconds.
    pub fn checkpoint(&self) -> Result<(), Error> {
        self.wait_for_thaw();
        Ok(self.connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?)
    }
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    // The agent's image has no folder for temporary files.
    connection.execute_batch(
        "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256; PRAGMA temp_store = MEMORY;",
    )?;
    Ok(connection)
}

/// Opens the file in a way that needs no write and no lock, and so works on a full or read-only disk.
///
/// No [`Writable`] may be open meanwhile, because closing this connection would release its locks.
pub(super) fn open_read_only(path: &Path) -> Result<Connection, Error> {
    // SQLite ignores the log of an immutable database, and otherwise creates one that is missing.
    let option = if log_path(path).exists() { "vfs=unix-none" } else { "immutable=1" };
    let name = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let connection = Connection::open_with_flags(format!("file:{name}?{option}"), flags)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // In this mode SQLite keeps the log's index in memory.
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(connection)
}

fn log_path(path: &Path) -> PathBuf {
    path.with_extension("db-wal")
}

pub(super) fn format_of(connection: &Connection) -> Result<i64, Error> {
    match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        format @ ..=FORMAT => Ok(format),
        format => Err(Error::Newer(format)),
    }
}

/// Renames a damaged database, and makes a new one with the rows that can still be read. Returns
/// the damaged one's new name.
pub(super) fn replace_damaged(path: &Path, boot: &str) -> Result<PathBuf, Error> {
    let kept = set_aside(path)?;
    let mut new = Writable::open(path, boot)?;
    if let Ok(old) = open_read_only(&kept) {
        let transaction = new.connection.transaction()?;
        for table in ["meta", "pods", "containers", "events"] {
            // The error is the damage, and the rows before it have been copied.
            let _ = copy_rows(&old, &transaction, table);
        }
        transaction.commit()?;
    }
    Ok(kept)
}

fn copy_rows(from: &Connection, to: &Connection, table: &str) -> rusqlite::Result<()> {
    let mut query = from.prepare(&format!("SELECT * FROM {table}"))?;
    let columns = query.column_count();
    let places = vec!["?"; columns].join(", ");
    let mut insert = to.prepare(&format!("REPLACE INTO {table} VALUES ({places})"))?;
    let mut rows = query.query([])?;
    while let Some(row) = rows.next()? {
        let values: Vec<Value> =
            (0..columns).map(|index| row.get(index)).collect::<Result<_, _>>()?;
        insert.execute(params_from_iter(values))?;
    }
    Ok(())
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
