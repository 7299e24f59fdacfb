//! The query thread. It reads the history and makes checkpoints, so that a disk that hangs holds up
//! no other thread for long.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::{database::Database, error::Error};

const MAX_WAITING: usize = 128;

type Job = Box<dyn FnOnce(&Database) + Send>;

pub(super) struct Queries {
    sender: SyncSender<Job>,
    /// The thread takes this when it starts.
    receiver: Mutex<Option<Receiver<Job>>>,
}

impl Queries {
    pub fn new() -> Self {
        let (sender, receiver) = sync_channel(MAX_WAITING);
        Self { sender, receiver: Mutex::new(Some(receiver)) }
    }

    pub fn spawn(&self, database: Arc<Database>) -> io::Result<()> {
        let jobs = self.receiver.lock().take().into_iter().flatten();
        let run = move || jobs.for_each(|job| job(&database));
        thread::Builder::new().name("cgwarden-query".into()).spawn(run).map(drop)
    }

    /// Queues a job, or drops it if too many wait.
    pub fn run_later(&self, job: impl FnOnce(&Database) + Send + 'static) {
        let _ = self.sender.try_send(Box::new(job));
    }

    pub fn run<T: Send + 'static>(
        &self,
        timeout: Duration,
        query: impl FnOnce(&Database) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, receiver) = sync_channel(1);
        // Sending only fails if the caller has stopped waiting.
        self.run_later(move |database| drop(sender.send(query(database))));
        receiver.recv_timeout(timeout).map_err(|_| Error::Slow)?
    }
}
