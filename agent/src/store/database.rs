//! Commits to the database and queries it, whatever state its file is in. Every call here can wait
//! for the disk.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rusqlite::Connection;

use super::{
    batch::Batch,
    error::Error,
    file::{self, FILE_NAME, Writable},
    history::{self, Filter, Retention},
    rows::{self, Restored},
};

/// A commit that makes the write-ahead log longer than this waits for a checkpoint.
const MAX_LOG_BYTES: u64 = 3584 << 10;
/// How many events of each class are kept in memory while the file cannot be written.
const MAX_UNSTORED_EVENTS: u32 = 4096;

/// Take the locks in the order of these fields.
pub struct Database {
    path: PathBuf,
    boot: String,
    /// How many events of each class the history keeps.
    history: u32,
    /// This is `None` until the file has been opened for writing.
    writer: Mutex<Option<Writer>>,
    /// A second connection for queries and checkpoints, which must not delay a commit.
    reader: Mutex<Option<Writable>>,
    unstored: Mutex<UnstoredEvents>,
}

struct Writer {
    file: Writable,
    retention: Retention,
}

/// The events of the commits that have failed. Their sequence numbers go on from the file's, so a
/// query reads them as the end of the history.
#[derive(Default)]
struct UnstoredEvents {
    memory: Option<(Connection, Retention)>,
    last_sequence: i64,
}

/// The database file has been replaced, so everything has to be stored again. The text says why.
pub struct Replaced(pub String);

impl Database {
    /// Opens the database in `directory`, and reads all that can be read of it. The messages say
    /// what is wrong with it.
    pub fn open(directory: &Path, boot: &str, history: u32) -> (Self, Restored, Vec<String>) {
        let database = Self {
            path: directory.join(FILE_NAME),
            boot: boot.into(),
            history,
            writer: Mutex::default(),
            reader: Mutex::default(),
            unstored: Mutex::default(),
        };
        let mut problems = Vec::new();
        let mut restored = database.open_and_restore(&mut problems);
        if let Err(damage) = &restored
            && damage.is_damage()
            && let Ok(Replaced(message)) = database.lock_and_replace(damage)
        {
            problems = vec![message];
            restored = database.open_and_restore(&mut problems);
        }
        let restored = restored.unwrap_or_else(|error| {
            problems.push(format!(
                "cannot use {}: {error}; it is left as it is, and nothing is stored until it can be written",
                database.path.display()
            ));
            let restored = database.read(|file| database.restore(file, &mut problems));
            restored.unwrap_or_default()
        });
        (database, restored, problems)
    }

    fn open_and_restore(&self, problems: &mut Vec<String>) -> Result<Restored, Error> {
        let mut writer = self.writer.lock();
        self.restore(&self.opened(&mut writer)?.file.connection, problems)
    }

    fn restore(&self, file: &Connection, problems: &mut Vec<String>) -> Result<Restored, Error> {
        self.unstored.lock().last_sequence = history::last_sequence(file)?;
        rows::restore(file, &self.boot, problems)
    }

    fn opened<'a>(&self, writer: &'a mut Option<Writer>) -> Result<&'a mut Writer, Error> {
        if let Some(writer) = writer {
            return Ok(writer);
        }
        let mut reader = self.reader.lock();
        let file = Writable::open(&self.path, &self.boot)?;
        *reader = Some(file.second_connection(&self.path)?);
        Ok(writer.insert(Writer { file, retention: Retention::new(self.history) }))
    }

    fn lock_and_replace(&self, cause: &Error) -> Result<Replaced, Error> {
        self.replace(&mut self.writer.lock(), cause)
    }

    fn replace(&self, writer: &mut Option<Writer>, cause: &Error) -> Result<Replaced, Error> {
        let mut reader = self.reader.lock();
        (*writer, *reader) = (None, None);
        let problem = format!("cannot use {}: {cause}", self.path.display());
        if !cause.is_damage() {
            return Ok(Replaced(format!("{problem}; everything is stored again")));
        }
        let kept = file::replace_damaged(&self.path, &self.boot)?;
        Ok(Replaced(format!(
            "{problem}; it is kept as {}, and a new one has what could be read of it",
            kept.display()
        )))
    }

    /// Writes a batch in one transaction. If that fails, its events are kept for the next commit.
    pub(super) fn commit(&self, batch: &Batch) -> Result<(), (Error, Option<Replaced>)> {
        let mut writer = self.writer.lock();
        let Err(error) = self.opened(&mut writer).and_then(|writer| self.write(writer, batch))
        else {
            return Ok(());
        };
        if let Err(error) = self.unstored.lock().append(batch, self.history) {
            tracing::error!(%error, "cannot keep events in memory");
        }
        let mut replaced = None;
        if error.is_damage() || matches!(error, Error::Deleted) {
            replaced = self.replace(&mut writer, &error).ok();
        }
        Err((error, replaced))
    }

    fn write(&self, Writer { file, retention }: &mut Writer, batch: &Batch) -> Result<(), Error> {
        let (connection, mut next_retention) = (&file.connection, *retention);
        file.wait_for_thaw();
        // rusqlite's own transactions would compile BEGIN and COMMIT anew each time.
        connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        let mut write = || {
            rows::write(connection, batch)?;
            let mut events = self.unstored.lock().rows()?;
            events.extend(batch.events.iter().map(history::Row::from));
            let last_sequence = history::append(connection, &events, &mut next_retention)?;
            connection.prepare_cached("COMMIT")?.execute([])?;
            Ok((last_sequence, file.log_size()?))
        };
        let written: Result<_, Error> = write();
        if !connection.is_autocommit() {
            connection.execute_batch("ROLLBACK")?;
        }
        let (last_sequence, log_size) = written?;
        *retention = next_retention;
        if let Some(last_sequence) = last_sequence {
            *self.unstored.lock() = UnstoredEvents { memory: None, last_sequence };
        }
        // The log only starts over once all of it has been moved. Under steady load that needs a
        // moment without commits and queries.
        if log_size > MAX_LOG_BYTES {
            let _no_queries = self.reader.lock();
            log_failed_checkpoint(file.checkpoint());
        }
        Ok(())
    }

    /// Runs a query on the file, even if that cannot be written.
    fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T, Error>) -> Result<T, Error> {
        let reader = self.reader.lock();
        if let Some(file) = &*reader {
            file.wait_for_thaw();
            return query(&file.connection);
        }
        let connection = file::open_read_only(&self.path)?;
        file::format_of(&connection)?;
        query(&connection)
    }

    /// Runs a query on the stored history. A file that the agent could not open counts as empty,
    /// because that has been reported.
    fn read_history<T>(
        &self,
        query: impl FnOnce(&Connection) -> Result<Vec<T>, Error>,
    ) -> Result<Vec<T>, Error> {
        let is_open = self.reader.lock().is_some();
        let found = self.read(query);
        if is_open { found } else { Ok(found.unwrap_or_default()) }
    }

    /// Returns the next matching events after the one at `cursor` as JSON, and moves the cursor past them.
    pub fn events(&self, filter: &Filter, cursor: &mut i64) -> Result<Vec<String>, Error> {
        let page = self.read_history(|file| history::events(file, filter, cursor))?;
        match &self.unstored.lock().memory {
            Some((memory, _)) if page.is_empty() => history::events(memory, filter, cursor),
            _ => Ok(page),
        }
    }

    /// Returns the newest drift events of the files of a pod and its containers, the newest first.
    pub fn last_drifts(&self, pod: &str) -> Result<Vec<serde_json::Value>, Error> {
        let stored = self.read_history(|file| history::last_drifts(file, pod))?;
        match &self.unstored.lock().memory {
            Some((memory, _)) => Ok([history::last_drifts(memory, pod)?, stored].concat()),
            None => Ok(stored),
        }
    }

    /// Moves the write-ahead log into the database file, beside the commits.
    pub(super) fn checkpoint(&self) {
        log_failed_checkpoint(self.reader.lock().as_ref().map_or(Ok(()), Writable::checkpoint));
    }
}

/// A failed checkpoint loses nothing, and the next one tries again.
fn log_failed_checkpoint(result: Result<(), Error>) {
    if let Err(error) = result {
        tracing::debug!(%error, "a checkpoint failed");
    }
}

impl UnstoredEvents {
    fn append(&mut self, batch: &Batch, history: u32) -> Result<(), Error> {
        if batch.events.is_empty() {
            return Ok(());
        }
        let (memory, retention) = if let Some(memory) = &mut self.memory {
            memory
        } else {
            let memory = Connection::open_in_memory()?;
            memory.execute_batch(file::SCHEMA)?;
            self.memory.insert((memory, Retention::new(history.min(MAX_UNSTORED_EVENTS))))
        };
        let mut rows: Vec<_> = batch.events.iter().map(history::Row::from).collect();
        rows[0].least_sequence = self.last_sequence + 1;
        history::append(memory, &rows, retention).map(drop)
    }

    fn rows(&self) -> Result<Vec<history::Row>, Error> {
        self.memory.as_ref().map_or(Ok(Vec::new()), |(memory, _)| history::all_rows(memory))
    }
}
