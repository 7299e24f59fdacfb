//! Pins the observer in a bpffs, so that it goes on recording while no agent runs.
//!
//! Each agent loads programs and maps of its own, and pins them in a new directory. It then reads
//! what the earlier ones have recorded, and removes their pins. So a restart and an upgrade are alike.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use aya::maps::{LpmTrie, Map, MapData, RingBuf};
use cgwarden_common::FORMAT;
use nix::sys::statfs;

use crate::{error::Error, programs::Programs};

/// The start of the name of an agent's directory. The format of its records comes next.
const PREFIX: &str = "observer-";

/// The directory in which agents pin their observers.
#[derive(Clone, Debug)]
pub struct PinDir {
    root: PathBuf,
    /// This agent's directory in it.
    own: PathBuf,
}

/// The maps of an observer that an earlier agent has pinned.
pub struct EarlierPins {
    /// What its programs have recorded, and no agent has read.
    pub ring: RingBuf<MapData>,
    /// The cgroups that it watches.
    pub watched: LpmTrie<MapData, [u64; 2], u8>,
}

impl PinDir {
    /// Returns `None` unless `root` is in a bpffs, or could be made in one.
    pub fn at(root: &Path) -> Option<Self> {
        let found = statfs::statfs(root).ok().or_else(|| statfs::statfs(root.parent()?).ok())?;
        let unique = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let own = root.join(format!("{PREFIX}{FORMAT}-{unique}"));
        (found.filesystem_type() == statfs::BPF_FS_MAGIC).then(|| Self { root: root.into(), own })
    }

    /// Pins the maps that a later agent reads. Call it before they are taken.
    pub fn pin_maps(&self, programs: &Programs) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.own).map_err(Error::PinDir)?;
        ["EVENTS", "WATCHED"].into_iter().try_for_each(|name| programs.pin_map(name, &self.own))
    }

    /// Pins the attached programs. After an error they are still attached.
    pub fn pin_links(&self, programs: &mut Programs) -> Result<(), Error> {
        programs.pin_links(&self.own)
    }

    /// Opens the earlier observers whose records this version can read, the oldest first.
    pub fn open_earlier(&self) -> Vec<EarlierPins> {
        let open = |directory: &PathBuf| {
            let map = |name| Map::from_map_data(MapData::from_pin(directory.join(name))?);
            let ring = map("EVENTS").and_then(TryInto::try_into).ok()?;
            Some(EarlierPins { ring, watched: map("WATCHED").and_then(TryInto::try_into).ok()? })
        };
        self.earlier(&format!("{PREFIX}{FORMAT}-")).iter().filter_map(open).collect()
    }

    /// Removes the pins of every earlier agent, of any version. That detaches their programs.
    pub fn remove_earlier(&self) -> io::Result<()> {
        self.earlier(PREFIX).iter().try_for_each(fs::remove_dir_all)
    }

    /// Removes all pins. This agent's programs stay attached until it exits.
    pub fn remove_all(&self) -> io::Result<()> {
        self.remove_earlier()?;
        if self.own.exists() {
            fs::remove_dir_all(&self.own)?;
        }
        // The directory stays if it holds anything else, or if it is the mount itself.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }

    fn earlier(&self, prefix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
        paths.retain(|path| *path != self.own);
        paths.sort();
        paths
    }
}
