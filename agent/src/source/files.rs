//! Watches the policy directory with inotify, and reloads its files when they change.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use cgwarden_client::files::{list, load_listed};
use cgwarden_model::{document::Problem, policy::Loaded};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};

/// An editor saves a file in several steps, so a reload waits until no event has come for this
/// long.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// The longest that a steady stream of events can delay a reload.
const MAX_DEBOUNCE: Duration = Duration::from_secs(2);

/// How often the files are read while one of their directories cannot be watched.
const UNWATCHED_POLL: Duration = Duration::from_secs(5);
/// This many reads empty a full inotify queue of the usual size.
const MAX_BATCHES: usize = 256;
/// A change of a file's time looks like a write that is never closed. So a file only counts as
/// being written for this long after its last change.
const MAX_WRITING: Duration = Duration::from_mins(10);

/// Watches one directory, which does not have to exist yet.
pub struct Watcher {
    directory: PathBuf,
    inotify: Inotify,
    /// The real path of each watched directory.
    watches: HashMap<WatchDescriptor, PathBuf>,
    /// The watch on the nearest existing parent, and the only entry of it that matters. This is `None`
    /// if there are links, because those can lead through any entry.
    way_in: Option<(WatchDescriptor, OsString)>,
    /// The files that have been changed and not closed yet, by real path, with the last change's time.
    being_written: HashMap<PathBuf, Instant>,
    /// The files that have been changed since the last read began.
    changed: HashSet<PathBuf>,
    /// Whether the last read has to be repeated without waiting for an event.
    is_stale: bool,
    has_failed_watch: bool,
}

impl Watcher {
    pub fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self {
            directory: std::path::absolute(directory)?,
            inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?,
            watches: HashMap::new(),
            way_in: None,
            being_written: HashMap::new(),
            changed: HashSet::new(),
            is_stale: false,
            has_failed_watch: false,
        })
    }

    /// Renews the watches and then reads the files, so that no later change is missed.
    pub fn read(&mut self) -> Vec<Loaded> {
        let origin = self.directory.display().to_string();
        let paths = match self.watch_and_list() {
            Ok(paths) => paths,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let reason = "the directory is missing; to remove its documents, create it empty";
                return vec![Loaded::absent(&origin, reason)];
            }
            Err(error) => {
                let problem = Problem::new(format!("cannot list it: {error}"));
                return vec![Loaded::new(origin, vec![Err(problem)])];
            }
        };
        self.changed.clear();
        let mut files = load_listed(&paths);
        self.is_stale = self.take_events();
        self.being_written.retain(|_, changed| changed.elapsed() < MAX_WRITING);
        // The first part of a policy can be valid, and select more pods than the whole.
        for (path, file) in paths.iter().zip(&mut files) {
            let is_partial =
                |real| self.being_written.contains_key(&real) || self.changed.contains(&real);
            if fs::canonicalize(path).is_ok_and(is_partial) {
                *file = Loaded::absent(&file.origin, "the file is still being written");
            }
        }
        files
    }

    fn watch_and_list(&mut self) -> io::Result<Vec<PathBuf>> {
        let (old, directory) = (std::mem::take(&mut self.watches), self.directory.clone());
        let contents = Mask::IN_MODIFY | Mask::IN_CLOSE_WRITE;
        self.has_failed_watch = false;
        // Watch the nearest existing parent too, to see the directory being created or replaced.
        let entry = directory.ancestors().find(|entry| entry.parent().is_some_and(Path::is_dir));
        self.way_in = entry.and_then(|entry| {
            let watch = self.watch(entry.parent()?, Mask::empty())?;
            Some((watch, entry.file_name().filter(|_| !entry.is_symlink())?.to_owned()))
        });
        self.watch(&directory, contents);
        let paths = list(&directory);
        for link in paths.iter().flatten().filter(|path| path.is_symlink()) {
            self.way_in = None;
            if let Some(parent) = fs::canonicalize(link).ok().as_deref().and_then(Path::parent) {
                self.watch(parent, contents);
            }
        }
        for stale in old.into_keys().filter(|old| !self.watches.contains_key(old)) {
            // The kernel may have dropped the watch along with its directory.
            let _ = self.inotify.rm_watch(stale);
        }
        paths
    }

    fn watch(&mut self, directory: &Path, extra: Mask) -> Option<WatchDescriptor> {
        let real = fs::canonicalize(directory).ok()?;
        let add_to_mask = Mask::from_bits_retain(nix::libc::IN_MASK_ADD);
        let entries = Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE | Mask::IN_ATTRIB;
        let added = self.inotify.add_watch(&real, entries | extra | add_to_mask).ok();
        self.has_failed_watch |= added.is_none();
        self.watches.insert(added?, real);
        added
    }

    /// Starts a thread that passes the files to `on_reload` after each change, and at least once
    /// every `period`.
    pub fn follow(
        mut self,
        period: Duration,
        mut on_reload: impl FnMut(Vec<Loaded>) + Send + 'static,
    ) -> io::Result<()> {
        let run = move || {
            loop {
                if !self.is_stale {
                    self.wait(if self.has_failed_watch {
                        period.min(UNWATCHED_POLL)
                    } else {
                        period
                    });
                }
                let started = Instant::now();
                while self.wait(DEBOUNCE) && started.elapsed() < MAX_DEBOUNCE {}
                on_reload(self.read());
            }
        };
        thread::Builder::new().name("cgwarden-files".into()).spawn(run).map(drop)
    }

    /// Waits for an event that can concern the files, and returns whether there was one.
    fn wait(&mut self, timeout: Duration) -> bool {
        let started = Instant::now();
        while let Some(left) = timeout.checked_sub(started.elapsed()) {
            let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            let ready = poll(&mut [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)], left);
            if self.take_events() {
                return true;
            }
            // An interrupted poll only causes an early reload.
            if ready != Ok(1) {
                break;
            }
        }
        false
    }

    /// Notes which files are being written, and returns whether any event can concern the files.
    fn take_events(&mut self) -> bool {
        let is_beside = |event: &InotifyEvent| match (&self.way_in, &event.name) {
            (Some((parent, entry)), Some(name)) => event.wd == *parent && name != entry,
            _ => false,
        };
        let batches = std::iter::from_fn(|| self.inotify.read_events().ok());
        let events = batches.take(MAX_BATCHES).flatten();
        let events: Vec<_> = events.filter(|event| !is_beside(event)).collect();
        for event in &events {
            if event.mask.contains(Mask::IN_Q_OVERFLOW) {
                self.being_written.clear();
            }
            let (Some(directory), Some(name)) = (self.watches.get(&event.wd), &event.name) else {
                continue;
            };
            let path = directory.join(name);
            if event.mask.contains(Mask::IN_MODIFY) {
                self.changed.insert(path.clone());
                self.being_written.insert(path, Instant::now());
            } else if !event.mask.contains(Mask::IN_ATTRIB) {
                self.being_written.remove(&path);
            }
        }
        !events.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_change_beside_the_directory_only_counts_if_a_link_can_lead_through_it() {
        type SetUp = fn(&Path) -> io::Result<()>;
        let setups: [(SetUp, bool); 4] = [
            (|_| Ok(()), false),
            (|directory| fs::create_dir(directory), false),
            (|directory| symlink("beside", directory), true),
            (
                |directory| {
                    fs::create_dir(directory).and(symlink("../beside", directory.join("a.yaml")))
                },
                true,
            ),
        ];
        for (set_up, counts) in setups {
            let parent = tempfile::tempdir().unwrap();
            let directory = parent.path().join("policies");
            set_up(&directory).unwrap();
            let mut watcher = Watcher::new(&directory).unwrap();
            watcher.read();
            fs::write(parent.path().join("beside"), "").unwrap();
            assert_eq!(watcher.take_events(), counts);
            fs::rename(&directory, parent.path().join("old"))
                .or_else(|_| fs::create_dir(&directory))
                .unwrap();
            assert!(watcher.take_events());
        }
    }
}
