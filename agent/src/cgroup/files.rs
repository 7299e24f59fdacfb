//! Reading and writing settings.

use std::{fs, io::Read};

use nix::{errno::Errno, fcntl::OFlag, unistd};

use super::{Hierarchy, Tree};
use crate::setting::{File, Key, Reading, Value};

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
        match hierarchy.read(directory, &key.file.to_string()) {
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

    /// Writes one line with one call, as the kernel needs. Never creates a file.
    pub fn write(&self, directory: &str, file: File, text: &str) -> Result<(), Refused> {
        let write = || {
            let hierarchy = self.of(file.controller()).ok_or(Errno::ENOENT)?;
            let truncate = if hierarchy.is_plain_folder { OFlag::O_TRUNC } else { OFlag::empty() };
            let opened =
                hierarchy.open(directory, &file.to_string(), OFlag::O_WRONLY | truncate)?;
            // Without the newline an empty value would never reach the controller.
            unistd::write(&opened, format!("{text}\n").as_bytes())
        };
        write().map(drop).map_err(|errno| Refused { file, text: text.to_owned(), errno })
    }
}

impl Hierarchy {
    pub(super) fn read(&self, directory: &str, name: &str) -> nix::Result<String> {
        let file = self.open(directory, name, OFlag::O_RDONLY)?;
        let mut start = [0; 256];
        let length = unistd::read(&file, &mut start)?;
        let mut bytes = start[..length].to_vec();
        // The kernel fills a buffer this small unless the file ends, so most need no second read.
        if length == start.len() {
            let rest = fs::File::from(file).take(1 << 22).read_to_end(&mut bytes);
            rest.map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))?;
        }
        String::from_utf8(bytes).map_err(|_| Errno::EILSEQ)
    }

    pub(super) fn number(&self, directory: &str, name: &str) -> Option<u64> {
        self.read(directory, name).ok()?.trim().parse().ok()
    }

    pub(super) fn entry(&self, directory: &str, file: &str, name: &str) -> Option<u64> {
        entry(&self.read(directory, file).ok()?, name)
    }
}

/// One entry of a file of `name number` lines.
pub(super) fn entry(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
