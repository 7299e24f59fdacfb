//! Policies from a directory, read again whenever it changes.

use std::{
    fs,
    io::{self, Read},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use cgwarden_model::{
    document::{MAX_FILE_BYTES, Problem},
    policy::Loaded,
};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor},
};

/// An editor saves in several steps. They are taken as done after this long without another.
const SETTLE: Duration = Duration::from_millis(100);
const MAX_SETTLE: Duration = Duration::from_secs(2);

/// The documents' files in a directory, in name order. A ConfigMap's own entries start with `..`.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let is_document = |path: &PathBuf| {
        let extension =
            path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
        let is_hidden =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        matches!(extension.as_deref(), Some("yaml" | "yml" | "json"))
            && !is_hidden
            && !path.is_dir()
    };
    let mut paths =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(is_document);
    paths.sort();
    Ok(paths)
}

pub fn load(origin: &Path, opened: io::Result<impl Read>) -> Loaded {
    let origin = origin.display().to_string();
    match opened.and_then(read) {
        Ok(bytes) => Loaded::parse(&origin, &bytes),
        Err(error) => Loaded {
            origin,
            documents: vec![Err(Problem::new(format!("cannot read it: {error}")))],
        },
    }
}

/// All of a file, or enough of it to show that it is too large.
pub fn read(file: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Follows one directory, which need not exist.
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

    /// Any change after this call ends the next wait.
    pub fn read(&mut self) -> io::Result<Vec<Loaded>> {
        let old = std::mem::take(&mut self.watches);
        // The nearest parent shows the directory being made or replaced.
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
        // A pipe with a policy's name must not hang the agent.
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

    /// Hands over the files after each change, and every `period` in any case.
    pub fn follow(
        mut self,
        period: Duration,
        mut take: impl FnMut(io::Result<Vec<Loaded>>) + Send + 'static,
    ) -> io::Result<()> {
        let run = move || {
            loop {
                self.wait(period);
                let started = Instant::now();
                while self.wait(SETTLE) && started.elapsed() < MAX_SETTLE {}
                take(self.read());
            }
        };
        thread::Builder::new().name("cgwarden-files".into()).spawn(run).map(drop)
    }

    /// True if something changed.
    fn wait(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        // An interrupted wait is only an early reload.
        let _ = poll(&mut [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)], timeout);
        self.inotify.read_events().is_ok()
    }
}
