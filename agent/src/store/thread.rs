//! The store thread, and the handle through which other threads give it work.

use std::{
    io,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use tokio::sync::{oneshot, watch};

use super::{batch::Batch, database::Database, error::Error};

/// This many commits make about two megabytes of log.
const COMMITS_PER_CHECKPOINT: u32 = 200;

/// The handle of the store thread. None of its methods waits for the disk, apart from the queries
/// of [`Self::database`].
#[derive(Clone)]
pub struct Store(Arc<StoreInner>);

struct StoreInner {
    database: Database,
    inbox: Mutex<Inbox>,
    wakeup: Condvar,
    /// Ticks whenever events have been added to the history.
    history: watch::Sender<()>,
}

#[derive(Default)]
struct Inbox {
    batch: Batch,
    /// These are dropped once `batch` has been committed, or its commit has failed.
    waiters: Vec<oneshot::Sender<()>>,
    /// Whether anything has arrived since the last commit started.
    has_work: bool,
    is_committing: bool,
    is_failing: bool,
}

/// Ends once everything that was submitted before it has been committed, or has failed to be.
pub struct Commit(oneshot::Receiver<()>);

/// A commit that the agent has to report.
pub enum CommitReport {
    /// `is_first` is false if the commit before it failed too.
    Failed { error: Error, is_first: bool },
    /// A commit worked after one that had failed.
    Recovered,
}

impl Commit {
    pub async fn done(self) {
        // The sender is dropped and never used.
        let _ = self.0.await;
    }

    /// Blocks the thread, which must not be one that runs async tasks.
    pub fn wait(self) {
        let _ = self.0.blocking_recv();
    }
}

impl Store {
    /// Submitted changes wait until [`Self::spawn`] has started the thread.
    pub fn new(database: Database) -> Self {
        let (inbox, wakeup, history) = (Mutex::default(), Condvar::new(), watch::Sender::new(()));
        Self(Arc::new(StoreInner { database, inbox, wakeup, history }))
    }

    pub fn database(&self) -> &Database {
        &self.0.database
    }

    /// Returns a receiver that changes whenever the history has grown.
    pub fn history_changes(&self) -> watch::Receiver<()> {
        self.0.history.subscribe()
    }

    /// Hands changes to the store thread. They are committed in the order of these calls.
    pub fn submit(&self, batch: Batch) {
        let mut inbox = self.inbox();
        inbox.batch.merge(batch);
        self.wake(inbox);
    }

    /// Returns a [`Commit`] for everything that has been submitted so far.
    pub fn flush(&self) -> Commit {
        let (sender, receiver) = oneshot::channel();
        let mut inbox = self.inbox();
        if inbox.is_committing || !inbox.batch.is_empty() {
            inbox.waiters.push(sender);
            self.wake(inbox);
        }
        Commit(receiver)
    }

    fn wake(&self, mut inbox: MutexGuard<'_, Inbox>) {
        let is_asleep = !inbox.has_work && !inbox.is_committing;
        inbox.has_work = true;
        drop(inbox);
        if is_asleep {
            self.0.wakeup.notify_one();
        }
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts the store thread, which runs for as long as the process.
    pub fn spawn(&self, report: impl Fn(CommitReport) + Send + 'static) -> io::Result<()> {
        let store = self.clone();
        let run = move || {
            let mut checkpoints = Checkpoints::default();
            loop {
                drop(store.0.wakeup.wait_while(store.inbox(), |inbox| !inbox.has_work));
                if store.commit_submitted(&report) {
                    checkpoints.count_commit(&store);
                }
            }
        };
        thread::Builder::new().name("cgwarden-store".into()).spawn(run).map(drop)
    }

    /// Commits what has been submitted, and returns whether there was anything. This is one round
    /// of the store thread.
    pub fn commit_submitted(&self, report: impl Fn(CommitReport)) -> bool {
        let (mut batch, waiters) = {
            let mut inbox = self.inbox();
            (inbox.has_work, inbox.is_committing) = (false, !inbox.batch.is_empty());
            (std::mem::take(&mut inbox.batch), std::mem::take(&mut inbox.waiters))
        };
        if batch.is_empty() {
            return false;
        }
        let result = self.0.database.commit(&batch);
        if !batch.events.is_empty() {
            self.0.history.send_replace(());
        }

        let mut inbox = self.inbox();
        inbox.is_committing = false;
        let was_failing = std::mem::replace(&mut inbox.is_failing, result.is_err());
        if result.is_err() {
            // The records go with the next commit. The events have been logged, and are dropped.
            batch.events.clear();
            batch.merge(std::mem::take(&mut inbox.batch));
            inbox.batch = batch;
        }
        drop(inbox);
        match result {
            Err(error) => report(CommitReport::Failed { error, is_first: !was_failing }),
            Ok(()) if was_failing => report(CommitReport::Recovered),
            Ok(()) => {}
        }
        drop(waiters);
        true
    }
}

/// Runs each checkpoint on a thread of its own, because it syncs and a hook may be waiting for the
/// next commit.
#[derive(Default)]
struct Checkpoints {
    commits: u32,
    running: Option<JoinHandle<()>>,
}

impl Checkpoints {
    fn count_commit(&mut self, store: &Store) {
        self.commits += 1;
        if self.commits < COMMITS_PER_CHECKPOINT
            || self.running.as_ref().is_some_and(|last| !last.is_finished())
        {
            return;
        }
        let store = store.clone();
        let run = move || {
            if let Err(error) = store.database().checkpoint() {
                tracing::debug!(%error, "a checkpoint failed");
            }
        };
        // If the thread cannot start, the next commit tries again.
        self.running = thread::Builder::new().name("cgwarden-wal".into()).spawn(run).ok();
        if self.running.is_some() {
            self.commits = 0;
        }
    }
}
