//! Waits for a runtime's socket to appear, without waking an idle agent.

use std::{io, os::fd::AsFd, path::PathBuf, time::Duration};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::{
    net::unix::pipe,
    time::{sleep, timeout},
};

use super::socket;

/// inotify does not see a socket that comes with a mount, or behind a link.
const SAFETY_NET: Duration = Duration::from_mins(5);
/// How often to look if inotify cannot be used.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A server makes its socket a moment before it listens, and files in `/run` come in bursts.
const SETTLE: Duration = Duration::from_millis(100);

/// A socket that may appear at one of several paths.
pub struct AwaitedSocket {
    paths: Vec<PathBuf>,
    /// This is only made if the socket is missing at the start. It is then kept, because closing it
    /// would block the thread that answers hooks for a grace period of the kernel's.
    watcher: Option<Watcher>,
}

struct Watcher {
    inotify: Inotify,
    /// The same descriptor, which tokio can wait for and read like a pipe's.
    events: pipe::Receiver,
}

impl AwaitedSocket {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let is_missing = !paths.is_empty() && socket::first_present(&paths).is_none();
        Self { paths, watcher: is_missing.then(Watcher::new).and_then(Result::ok) }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Ends once one of the paths is a socket.
    pub async fn wait(&self) {
        if self.paths.is_empty() {
            return std::future::pending().await;
        }
        loop {
            // The watches come first, so that a socket that appears in between is not missed.
            let watcher = self.watcher.as_ref().filter(|one| one.watch(&self.paths).is_ok());
            if socket::first_present(&self.paths).is_some() {
                return;
            }
            match watcher {
                Some(watcher) => drop(timeout(SAFETY_NET, watcher.events.readable()).await),
                None => sleep(POLL_INTERVAL).await,
            }
            sleep(SETTLE).await;
        }
    }
}

impl Watcher {
    fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let descriptor = inotify.as_fd().try_clone_to_owned()?;
        Ok(Self { inotify, events: pipe::Receiver::from_owned_fd_unchecked(descriptor)? })
    }

    /// Drops the earlier events, and asks for one when something appears on the way to one of `paths`.
    fn watch(&self, paths: &[PathBuf]) -> nix::Result<()> {
        while self.events.try_read(&mut [0; 4096]).is_ok() {}
        let new_entry =
            AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONESHOT;
        for path in paths {
            let nearest = path.ancestors().skip(1).find(|directory| directory.is_dir());
            self.inotify.add_watch(nearest.unwrap_or(".".as_ref()), new_entry)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::net::UnixListener, pin::pin};

    use super::*;

    #[tokio::test]
    async fn a_socket_in_a_new_directory_ends_the_wait_before_any_poll() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run/nri/nri.sock");
        let awaited = AwaitedSocket::new(vec![path.clone()]);
        let mut wait = pin!(awaited.wait());
        // Each new directory uses up a one-shot watch.
        for directory in ["other", "run", "run/nri"] {
            assert!(timeout(2 * SETTLE, &mut wait).await.is_err());
            fs::create_dir(folder.path().join(directory)).unwrap();
        }
        assert!(timeout(2 * SETTLE, &mut wait).await.is_err());
        let _listener = UnixListener::bind(&path).unwrap();
        timeout(SAFETY_NET / 2, wait).await.unwrap();
        assert!(awaited.watcher.is_some());
    }
}
