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

/// Ends once one of `paths` is a socket.
pub async fn wait_for_socket(paths: &[PathBuf]) {
    if paths.is_empty() {
        return std::future::pending().await;
    }
    loop {
        // The watches come first, so that a socket that appears in between is not missed.
        let watches = watch_nearest_directories(paths);
        if socket::first_present(paths).is_some() {
            return;
        }
        match watches {
            Ok(watches) => drop(timeout(SAFETY_NET, watches.readable()).await),
            Err(_) => sleep(POLL_INTERVAL).await,
        }
        sleep(SETTLE).await;
    }
}

/// Returns a descriptor that turns readable when something appears on the way to one of `paths`.
fn watch_nearest_directories(paths: &[PathBuf]) -> io::Result<pipe::Receiver> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let arrivals = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
    for path in paths {
        let nearest = path.ancestors().skip(1).find(|directory| directory.is_dir());
        inotify.add_watch(nearest.unwrap_or(".".as_ref()), arrivals)?;
    }
    // The descriptor is only waited for, which works as for a pipe.
    pipe::Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::net::UnixListener, pin::pin};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_socket_in_a_new_directory_ends_the_wait_before_any_poll() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [folder.path().join("run/nri/nri.sock")];
        let mut wait = pin!(wait_for_socket(&paths));
        assert!(wait.as_mut().now_or_never().is_none());
        fs::create_dir_all(folder.path().join("run/nri")).unwrap();
        let _listener = UnixListener::bind(&paths[0]).unwrap();
        timeout(SAFETY_NET / 2, wait).await.unwrap();
    }
}
