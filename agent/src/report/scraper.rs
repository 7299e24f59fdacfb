//! Renders the metrics on a thread of its own, once for all the scrapes that wait.

use std::{io, thread, time::Instant};

use hyper::body::Bytes;
use tokio::sync::{mpsc, oneshot};

/// The handle of the thread.
#[derive(Clone)]
pub(super) struct Scraper(mpsc::Sender<oneshot::Sender<Bytes>>);

impl Scraper {
    pub fn spawn(room: usize, render: impl Fn() -> String + Send + 'static) -> io::Result<Self> {
        let (sender, mut receiver) = mpsc::channel::<oneshot::Sender<Bytes>>(room);
        let run = move || {
            let mut waiting = Vec::new();
            while receiver.blocking_recv_many(&mut waiting, room) > 0 {
                let started = Instant::now();
                let (text, is_crowded) = (Bytes::from(render()), waiting.len() > 1);
                // Sending only fails if the client has gone.
                waiting.drain(..).for_each(|client| drop(client.send(text.clone())));
                // Many clients together get a quarter of one CPU at most.
                if is_crowded || !receiver.is_empty() {
                    thread::sleep(3 * started.elapsed());
                }
            }
        };
        thread::Builder::new().name("cgwarden-scrape".into()).spawn(run)?;
        Ok(Self(sender))
    }

    /// Returns a text that was rendered after this call, or `None` if too many scrapes wait.
    pub async fn scrape(&self) -> Option<Bytes> {
        let (sender, receiver) = oneshot::channel();
        self.0.try_send(sender).ok()?;
        receiver.await.ok()
    }
}
