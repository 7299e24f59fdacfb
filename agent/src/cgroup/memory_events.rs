//! Hears from the kernel when a cgroup's `memory.events` changes.

use std::{
    collections::HashMap,
    hash::Hash,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::{ManagedDir, Tree};

/// A set of watches, each for one notification, and named by a `Key` of the caller's.
pub struct MemoryEvents<Key> {
    /// This is opened for the first watch, because a user may only have 128 of them.
    inotify: Option<Inotify>,
    keys: HashMap<WatchDescriptor, Key>,
    watches: HashMap<Key, WatchDescriptor>,
}

impl<Key> Default for MemoryEvents<Key> {
    fn default() -> Self {
        Self { inotify: None, keys: HashMap::new(), watches: HashMap::new() }
    }
}

impl<Key: Clone + Eq + Hash> MemoryEvents<Key> {
    /// Returns the descriptor that turns readable when [`Self::take`] has something.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn listen_once(&mut self, tree: &Tree, dir: &ManagedDir, key: &Key) -> io::Result<()> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?),
        };
        let path = tree.anchor().path.join(&**dir).join("memory.events");
        let flags =
            AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ONESHOT | AddWatchFlags::IN_DONT_FOLLOW;
        let watch = inotify.add_watch(&path, flags)?;
        self.keys.insert(watch, key.clone());
        self.watches.insert(key.clone(), watch);
        Ok(())
    }

    pub fn cancel(&mut self, key: &Key) {
        if let Some((watch, inotify)) = self.watches.remove(key).zip(self.inotify.as_ref()) {
            self.keys.remove(&watch);
            // The kernel has dropped a watch that has fired.
            let _ = inotify.rm_watch(watch);
        }
    }

    /// Returns the keys whose watches have fired, without blocking.
    pub fn take(&mut self) -> Vec<Key> {
        let mut fired = Vec::new();
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            if events.iter().any(|event| event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)) {
                fired.extend(self.keys.values().cloned());
            }
            fired.extend(events.iter().filter_map(|event| self.keys.remove(&event.wd)));
        }
        for key in &fired {
            self.cancel(key);
        }
        fired
    }
}
