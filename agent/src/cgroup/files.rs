//! Reads and writes the files of settings.

use cgwarden_model::setting::{Bandwidth, File, Key, Reading, Settings, Value, v1};
use nix::{errno::Errno, fcntl::OFlag, unistd};

use super::{discovery::ManagedDir, hierarchy::read_whole, tree::Tree};

/// The kernel's refusal of a write.
#[derive(Debug, thiserror::Error)]
#[error("the kernel refused {text:?} for {file}: {}", .errno.desc())]
pub struct Refused {
    file: File,
    text: String,
    errno: Errno,
}

impl Tree {
    pub fn read(&self, directory: &str, key: &Key) -> Reading {
        let Some(hierarchy) = self.of(key.file.controller()) else { return Reading::NoFile };
        match hierarchy
            .open_setting(directory, key.file, OFlag::O_RDONLY)
            .and_then(|opened| read_whole(&opened))
        {
            Ok(text) => key.read(&text).map_or_else(
                |invalid| Reading::Failed(format!("cannot read it: {invalid}")),
                Reading::Value,
            ),
            // A file that was opened just before its cgroup was removed gives ENODEV.
            Err(Errno::ENOENT | Errno::ENODEV) if hierarchy.inode(directory).is_none() => {
                Reading::NoDirectory
            }
            Err(Errno::ENOENT | Errno::ENODEV | Errno::EOPNOTSUPP) => Reading::NoFile,
            Err(errno) => Reading::Failed(format!("cannot read it: {}", errno.desc())),
        }
    }

    pub fn value(&self, directory: &str, key: &Key) -> Option<Value> {
        match self.read(directory, key) {
            Reading::Value(value) => Some(value),
            _ => None,
        }
    }

    /// Returns the quota and the period, from the files of either cgroup version.
    pub fn bandwidth(&self, directory: &str) -> Bandwidth {
        v1::bandwidth_on_either(|file| self.value(directory, &file.into()))
    }

    /// Returns the values of those settings that can be read.
    pub fn values(&self, directory: &str, keys: impl IntoIterator<Item = Key>) -> Settings {
        let read = |key: Key| self.value(directory, &key).map(|value| (key, value));
        keys.into_iter().filter_map(read).collect()
    }

    /// Writes no bytes to the root cgroup. That changes nothing, and passes through the kernel
    /// function that the observer follows. Returns false if the tree is mounted read-only.
    pub fn write_nothing(&self) -> bool {
        let opened = self.anchor().open("", "cgroup.procs", OFlag::O_WRONLY);
        opened.map(|file| unistd::write(file, &[])).is_ok()
    }

    /// Asks the kernel to reclaim this many bytes from a cgroup, which never kills.
    ///
    /// `engine/write.rs` is the only caller.
    pub fn reclaim(&self, directory: &ManagedDir, bytes: u64) {
        let opened = self.anchor().open(directory, "memory.reclaim", OFlag::O_WRONLY);
        // The kernel fails the write if it has freed less. The caller reads the usage afterwards.
        let _ = opened.and_then(|file| unistd::write(file, bytes.to_string().as_bytes()));
    }

    /// Whether the kernel has `memory.reclaim`, which came in Linux 5.19.
    pub fn can_reclaim(&self, directory: &str) -> bool {
        self.anchor().open(directory, "memory.reclaim", OFlag::O_PATH).is_ok()
    }

    /// Writes one line with one system call, as the kernel needs. It never creates a file.
    ///
    /// `engine/write.rs` is the only caller.
    pub fn write(&self, directory: &ManagedDir, file: File, text: &str) -> Result<(), Refused> {
        let write = || {
            let hierarchy = self.of(file.controller()).ok_or(Errno::ENOENT)?;
            let truncate = if hierarchy.is_plain_folder { OFlag::O_TRUNC } else { OFlag::empty() };
            let opened = hierarchy.open_setting(directory, file, OFlag::O_WRONLY | truncate)?;
            // Without the newline an empty value would never reach the controller.
            unistd::write(&opened, format!("{text}\n").as_bytes())
        };
        write().map(drop).map_err(|errno| Refused { file, text: text.to_owned(), errno })
    }
}
