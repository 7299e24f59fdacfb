//! Watches the policy directory with inotify, and reloads its files when they change.

use std::{
    fs, io,
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use cgwarden_client::files::{list, load};
use cgwarden_model::policy::Loaded;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor},
};

/// An editor saves a file in several steps, so a reload waits until no event has come for this
/// long.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// The longest that a steady stream of events can delay a reload.
const MAX_DEBOUNCE: Duration = Duration::from_secs(2);

/// Watches one directory, which does not have to exist yet.
pub struct Watcher {
    directory: PathBuf,
    inotify: Inotify,
    watches: Vec<WatchDescriptor>,
}

impl Watcher {
    pub fn new(directory: &Path) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { directory: std::path::absolute(directory)?, inotify, watches: Vec::new() })
    }

    /// Renews the watches and then reads the files, so that no later change is missed.
    pub fn read(&mut self) -> io::Result<Vec<Loaded>> {
        let old = std::mem::take(&mut self.watches);
        // Watch the nearest existing parent too, to see the directory being created or replaced.
        let parent = self.directory.ancestors().skip(1).find(|parent| parent.is_dir());
        self.watches.extend(parent.and_then(|parent| self.watch(parent, Mask::empty())));
        self.watches.extend(self.watch(&self.directory, Mask::IN_CLOSE_WRITE));
        let paths = match list(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed,
        };
        for target in paths
            .iter()
            .flatten()
            .filter(|path| path.is_symlink())
            .filter_map(|link| fs::canonicalize(link).ok())
        {
            self.watches.extend(
                target.parent().and_then(|parent| self.watch(parent, Mask::IN_CLOSE_WRITE)),
            );
        }
        for stale in old.into_iter().filter(|old| !self.watches.contains(old)) {
            // The kernel may have dropped the watch along with its directory.
            let _ = self.inotify.rm_watch(stale);
        }
        // Open without blocking, so that a FIFO with a policy's name cannot hang the agent.
        let open =
            |path| fs::File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
        Ok(paths?.iter().map(|path| load(path, open(path))).collect())
    }

    fn watch(&self, directory: &Path, extra: Mask) -> Option<WatchDescriptor> {
        let add_to_mask = Mask::from_bits_retain(nix::libc::IN_MASK_ADD);
        self.inotify
            .add_watch(
                directory,
                Mask::IN_CREATE
                    | Mask::IN_DELETE
                    | Mask::IN_MOVE
                    | Mask::IN_ATTRIB
                    | extra
                    | add_to_mask,
            )
            .ok()
    }

    /// Starts a thread that passes the files to `on_reload` after each change, and at least once
    /// every `period`.
    pub fn follow(
        mut self,
        period: Duration,
        mut on_reload: impl FnMut(io::Result<Vec<Loaded>>) + Send + 'static,
    ) -> io::Result<()> {
        let run = move || {
            loop {
                self.wait(period);
                let started = Instant::now();
                while self.wait(DEBOUNCE) && started.elapsed() < MAX_DEBOUNCE {}
                on_reload(self.read());
            }
        };
        thread::Builder::new().name("cgwarden-files".into()).spawn(run).map(drop)
    }

    /// Waits for inotify events, and returns whether there were any.
    fn wait(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        // An interrupted poll only causes an early reload, so its error is ignored.
        let _ = poll(&mut [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)], timeout);
        self.inotify.read_events().is_ok()
    }
}
