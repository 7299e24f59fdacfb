//! Reading and writing settings.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, PoisonError},
};

use cgwarden_model::setting::{File, Key, Reading, Settings, Value};
use nix::{errno::Errno, fcntl::OFlag, sys::uio, unistd};

use super::{Hierarchy, Tree};

/// The kernel's answer to a write.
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
            // ENODEV is a file that was opened just before its cgroup went.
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

    /// Those that can be read.
    pub fn values(&self, directory: &str, keys: impl IntoIterator<Item = Key>) -> Settings {
        let read = |key: Key| self.value(directory, &key).map(|value| (key, value));
        keys.into_iter().filter_map(read).collect()
    }

    /// Writes one line with one call, as the kernel needs. Never creates a file.
    pub fn write(&self, directory: &str, file: File, text: &str) -> Result<(), Refused> {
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

impl Hierarchy {
    /// Opening is the dearest part of a repair, so one descriptor serves all of it if it can.
    fn open_setting(&self, directory: &str, file: File, flags: OFlag) -> nix::Result<Arc<OwnedFd>> {
        let open = |flags| self.open(directory, &file.to_string(), flags).map(Arc::new);
        let near = self.near.as_ref().filter(|near| near.directory == directory);
        let Some(files) = near.and_then(|near| near.files.as_ref()) else { return open(flags) };
        let mut files = files.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(opened) = files.get(&file) {
            return Ok(Arc::clone(opened));
        }
        // The tree may be mounted read-only, for an audit.
        let Ok(opened) = open(OFlag::O_RDWR) else { return open(flags) };
        files.insert(file, Arc::clone(&opened));
        Ok(opened)
    }

    pub(super) fn read(&self, directory: &str, name: &str) -> nix::Result<String> {
        read_whole(&self.open(directory, name, OFlag::O_RDONLY)?)
    }

    pub(super) fn number(&self, directory: &str, name: &str) -> Option<u64> {
        self.read(directory, name).ok()?.trim().parse().ok()
    }

    pub(super) fn entry(&self, directory: &str, file: &str, name: &str) -> Option<u64> {
        entry(&self.read(directory, file).ok()?, name)
    }
}

/// From its start, wherever an earlier use left off.
fn read_whole(file: &OwnedFd) -> nix::Result<String> {
    const MOST: usize = 1 << 22;
    let mut bytes = vec![0; 256];
    let mut length = match uio::pread(file, &mut bytes, 0) {
        // In a plain folder, a pipe stands in for a file that blocks.
        Err(Errno::ESPIPE) => unistd::read(file, &mut bytes),
        read => read,
    }?;
    // The kernel fills a buffer this small unless the file ends, so most need no second read.
    let mut has_more = length == bytes.len();
    while has_more && length < MOST {
        bytes.resize(length + 4096, 0);
        let more = uio::pread(
            file,
            &mut bytes[length..],
            length.try_into().map_err(|_| Errno::EOVERFLOW)?,
        )?;
        (length, has_more) = (length + more, more > 0);
    }
    bytes.truncate(length);
    String::from_utf8(bytes).map_err(|_| Errno::EILSEQ)
}

/// One entry of a file of `name number` lines.
pub(super) fn entry(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
