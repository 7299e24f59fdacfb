//! Reading and writing settings.

use std::{fs, io::Read};

use nix::{errno::Errno, fcntl::OFlag, unistd};

use super::{Hierarchy, Tree};
use crate::setting::{File, Key, Reading};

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
        let file = fs::File::from(self.open(directory, name, OFlag::O_RDONLY)?);
        let mut text = String::with_capacity(128);
        // Through `take`, because a `File` would first ask for its size and position.
        let read = file.take(1 << 22).read_to_string(&mut text);
        read.map_err(|error| error.raw_os_error().map_or(Errno::EILSEQ, Errno::from_raw))?;
        Ok(text)
    }

    pub(super) fn number(&self, directory: &str, name: &str) -> Option<u64> {
        self.read(directory, name).ok()?.trim().parse().ok()
    }

    /// One entry of a file of `name number` lines.
    pub(super) fn entry(&self, directory: &str, file: &str, name: &str) -> Option<u64> {
        let text = self.read(directory, file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}
