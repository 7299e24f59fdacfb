//! The store thread, and the handle through which other threads give it work.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use super::{
    batch::Batch,
    database::{Database, Replaced},
    error::Error,
    queries::Queries,
};

/// This many commits make about two megabytes of log.
const COMMITS_PER_CHECKPOINT: u32 = 200;
/// A commit that has failed is tried again this often, and sooner if someone waits for it.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The handle of the store thread. None of its methods waits for the disk without a timeout.
#[derive(Clone)]
pub struct Store(Arc<StoreInner>);

struct StoreInner {
    database: Arc<Database>,
    queries: Queries,
    inbox: Mutex<Inbox>,
    wakeup: Condvar,
    /// These two wake the threads and the tasks that wait for a commit.
    commit_ended: (Condvar, Notify),
    /// Ticks whenever events have been added to the history.
    history: watch::Sender<()>,
}

/// Each submitted batch gets the next number. The other numbers say how far the thread has come.
#[derive(Default)]
struct Inbox {
    batch: Batch,
    submitted: u64,
    stored: u64,
    /// The number of the last commit if that failed, and its error.
    failed: Option<(u64, Arc<str>)>,
    /// Whether a commit is to start at once.
    has_work: bool,
    committing_since: Option<Instant>,
    /// Whether a waiter has given up since the last commit that worked.
    is_late: bool,
    dropped_events: u64,
}

/// Stands for everything that was submitted before it.
pub struct Commit {
    store: Store,
    number: u64,
}

/// Why a change is not in the database. The store thread goes on trying.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotStored {
    #[error("{0}")]
    Failed(Arc<str>),
    /// `is_first` is false if another waiter has given up since the last commit that worked.
    #[error("the disk does not answer in time")]
    Late { is_first: bool },
}

/// A commit that the agent has to report.
pub enum CommitReport {
    /// `is_first` is false if the commit before it failed too.
    Failed { error: Error, is_first: bool },
    /// The database file was damaged or deleted. Everything has to be submitted again.
    Replaced(String),
    /// A commit worked after one that had failed or was late.
    Recovered,
}

impl Commit {
    /// Waits until the changes are stored, but not beyond `timeout` after `since`.
    pub async fn stored(self, since: Instant, timeout: Duration) -> Result<(), NotStored> {
        loop {
            let ended = self.store.0.commit_ended.1.notified();
            let deadline = match self.check(&mut self.store.inbox(), since, timeout) {
                Progress::Ended(result) => return result,
                Progress::WaitUntil(deadline) => deadline,
            };
            // The next check finds out whether the time is up.
            let _ = tokio::time::timeout_at(deadline.into(), ended).await;
        }
    }

    /// Blocks the thread until the changes are stored, but no longer than `timeout`.
    pub fn wait(self, timeout: Duration) -> Result<(), NotStored> {
        let (since, mut inbox) = (Instant::now(), self.store.inbox());
        loop {
            match self.check(&mut inbox, since, timeout) {
                Progress::Ended(result) => return result,
                Progress::WaitUntil(end) => {
                    _ = self.store.0.commit_ended.0.wait_until(&mut inbox, end)
                }
            }
        }
    }

    fn check(&self, inbox: &mut Inbox, since: Instant, timeout: Duration) -> Progress {
        if inbox.stored >= self.number {
            return Progress::Ended(Ok(()));
        }
        if let Some((_, error)) = inbox.failed.as_ref().filter(|(failed, _)| *failed >= self.number)
        {
            return Progress::Ended(Err(NotStored::Failed(Arc::clone(error))));
        }
        // Nobody waits for a commit that has already taken longer than the timeout.
        let deadline = inbox.committing_since.map_or(since, |start| start.min(since)) + timeout;
        if Instant::now() < deadline {
            return Progress::WaitUntil(deadline);
        }
        let is_first = !std::mem::replace(&mut inbox.is_late, true);
        Progress::Ended(Err(NotStored::Late { is_first }))
    }
}

enum Progress {
    Ended(Result<(), NotStored>),
    WaitUntil(Instant),
}

impl Store {
    /// Submitted changes and queries wait until [`Self::spawn`] has started the threads.
    pub fn new(database: Database) -> Self {
        Self(Arc::new(StoreInner {
            database: Arc::new(database),
            queries: Queries::new(),
            inbox: Mutex::default(),
            wakeup: Condvar::new(),
            commit_ended: (Condvar::new(), Notify::new()),
            history: watch::Sender::new(()),
        }))
    }

    /// Runs a query on the query thread, and blocks for its result, but no longer than `timeout`.
    pub fn query<T: Send + 'static>(
        &self,
        timeout: Duration,
        query: impl FnOnce(&Database) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.0.queries.run(timeout, query)
    }

    /// Returns a receiver that changes whenever the history has grown.
    pub fn history_changes(&self) -> watch::Receiver<()> {
        self.0.history.subscribe()
    }

    /// Returns how many events have been dropped because too many waited for the disk.
    pub fn dropped_events(&self) -> u64 {
        self.inbox().dropped_events
    }

    /// Hands changes to the store thread. They are committed in the order of these calls.
    pub fn submit(&self, batch: Batch) {
        if batch.is_empty() {
            return;
        }
        let mut inbox = self.inbox();
        let has_events = !batch.events.is_empty();
        inbox.dropped_events += inbox.batch.merge(batch);
        inbox.submitted += 1;
        // Even a commit that fails makes its events visible.
        if inbox.failed.is_none() || has_events {
            self.wake(inbox);
        }
    }

    /// Returns a [`Commit`] for everything that has been submitted so far.
    pub fn flush(&self) -> Commit {
        let mut inbox = self.inbox();
        // The disk may work again, so an earlier failure is not the answer.
        inbox.submitted += u64::from(inbox.failed.is_some());
        let commit = Commit { store: self.clone(), number: inbox.submitted };
        if inbox.failed.is_some() {
            self.wake(inbox);
        }
        commit
    }

    fn wake(&self, mut inbox: MutexGuard<'_, Inbox>) {
        inbox.has_work = true;
        drop(inbox);
        self.0.wakeup.notify_one();
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.inbox.lock()
    }

    /// Starts the store thread and the query thread, which run for as long as the process.
    pub fn spawn(&self, report: impl Fn(CommitReport) + Send + 'static) -> io::Result<()> {
        self.0.queries.spawn(Arc::clone(&self.0.database))?;
        let store = self.clone();
        let run = move || {
            for commits in (1..=COMMITS_PER_CHECKPOINT).cycle() {
                store.wait_for_work();
                store.commit_submitted(&report);
                // A checkpoint syncs, and a hook may be waiting for the next commit.
                if commits == COMMITS_PER_CHECKPOINT {
                    store.0.queries.run_later(Database::checkpoint);
                }
            }
        };
        thread::Builder::new().name("cgwarden-store".into()).spawn(run).map(drop)
    }

    fn wait_for_work(&self) {
        let (mut inbox, is_idle) = (self.inbox(), |inbox: &mut Inbox| !inbox.has_work);
        if inbox.failed.is_none() {
            return self.0.wakeup.wait_while(&mut inbox, is_idle);
        }
        let retry = Instant::now() + RETRY_INTERVAL;
        MutexGuard::unlocked(&mut inbox, || thread::sleep(MIN_RETRY_INTERVAL));
        self.0.wakeup.wait_while_until(&mut inbox, is_idle, retry);
    }

    /// Commits what has been submitted. This is one round of the store thread.
    pub fn commit_submitted(&self, report: impl Fn(CommitReport)) {
        let mut inbox = self.inbox();
        inbox.has_work = false;
        let number = inbox.submitted;
        if number == inbox.stored {
            return;
        }
        inbox.committing_since = Some(Instant::now());
        let mut batch = std::mem::take(&mut inbox.batch);
        drop(inbox);
        let result = self.0.database.commit(&batch);
        if !batch.events.is_empty() {
            self.0.history.send_replace(());
        }
        // The database keeps the events of a commit that has failed.
        batch.events.clear();

        if let Err((_, Some(Replaced(message)))) = &result {
            // This comes first, so that the next commit that works has every record.
            report(CommitReport::Replaced(message.clone()));
        }
        let mut inbox = self.inbox();
        inbox.committing_since = None;
        let was_failing = inbox.failed.take().is_some();
        let outcome = match result {
            Ok(()) => {
                inbox.stored = number;
                let was_late = std::mem::take(&mut inbox.is_late);
                (was_failing || was_late).then_some(CommitReport::Recovered)
            }
            Err((error, _)) => {
                inbox.failed = Some((number, error.to_string().into()));
                std::mem::swap(&mut inbox.batch, &mut batch);
                inbox.batch.merge(std::mem::take(&mut batch));
                Some(CommitReport::Failed { error, is_first: !was_failing })
            }
        };
        drop(inbox);
        self.0.commit_ended.0.notify_all();
        self.0.commit_ended.1.notify_waiters();
        outcome.into_iter().for_each(report);
    }
}
