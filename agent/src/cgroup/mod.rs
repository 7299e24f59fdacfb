//! The cgroup file system, v1 and v2. No other module touches it.
//!
//! Directories are named by their path below the root, which is the same in every v1 hierarchy.
//! No descriptor is kept for them, so the number of containers is not bound by the file limit.

mod disk;
mod files;
mod find;
mod mounts;
mod node;
mod remove;
pub mod systemd;
mod usage;

use std::{
    io,
    ops::Deref,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use litemap::LiteMap;
use nix::{
    fcntl::{self, OFlag, OpenHow, ResolveFlag},
    sys::{stat::Mode, statfs},
};

pub use self::{find::Directory, node::own_pod};
use cgwarden_model::setting::{Controller, File};

/// Why the cgroup file system cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no cgroup file system is mounted; mount the host's, and name it with --cgroup-root")]
    NotMounted,
    #[error("{0} holds no cgroup hierarchy")]
    NoHierarchy(PathBuf),
    #[error("cannot open the cgroup root {path}")]
    Open { path: PathBuf, source: io::Error },
    #[error("cannot list the mounts")]
    Mounts(#[from] procfs::ProcError),
}

/// This node's cgroups.
#[derive(Debug)]
pub struct Tree {
    /// Never empty. Directories are looked up in the first, which has the memory controller.
    hierarchies: Vec<Hierarchy>,
}

#[derive(Debug)]
struct Hierarchy {
    mount: Arc<Mount>,
    near: Option<Near>,
}

/// A directory that is opened once, at its first use, for all of its files.
#[derive(Debug)]
struct Near {
    directory: String,
    opened: OnceLock<nix::Result<OwnedFd>>,
    /// If this is set, its settings stay open for writing and for the read-back.
    files: Option<Mutex<LiteMap<File, Arc<OwnedFd>>>>,
}

impl Deref for Hierarchy {
    type Target = Mount;

    fn deref(&self) -> &Mount {
        &self.mount
    }
}

#[derive(Debug)]
struct Mount {
    /// As in `/proc/self/cgroup`; 0 on v2.
    id: u64,
    path: PathBuf,
    root: OwnedFd,
    is_v1: bool,
    /// A plain folder stands in for the kernel in tests and benchmarks.
    is_plain_folder: bool,
    /// Those that have settings. Empty for a hierarchy such as the freezer's.
    controllers: Vec<Controller>,
}

impl Tree {
    /// The hierarchies at `root`, or else wherever they are mounted.
    pub fn open(root: Option<&Path>) -> Result<Self, Error> {
        let mut hierarchies = mounts::discover(root)?;
        const { assert!(Controller::Memory as usize == 0, "its hierarchy must sort first") };
        hierarchies.sort_by_key(|hierarchy| {
            hierarchy.controllers.iter().min().map_or(usize::MAX, |first| *first as usize)
        });
        Ok(Self { hierarchies })
    }

    /// The same tree, for a short while in which several files of one directory are used.
    pub fn near(&self, directory: &str) -> Self {
        self.with_near(directory, false)
    }

    /// The same, where the settings that are read are likely to be written next.
    pub fn near_for_writing(&self, directory: &str) -> Self {
        self.with_near(directory, !self.is_plain_folder())
    }

    fn with_near(&self, directory: &str, keeps_files: bool) -> Self {
        let near = |hierarchy: &Hierarchy| Hierarchy {
            mount: Arc::clone(&hierarchy.mount),
            near: Some(Near {
                directory: directory.into(),
                opened: OnceLock::new(),
                files: keeps_files.then(Mutex::default),
            }),
        };
        Self { hierarchies: self.hierarchies.iter().map(near).collect() }
    }

    /// `v2`, `v1` or `hybrid`.
    pub fn version(&self) -> &'static str {
        match self.hierarchies.iter().filter(|hierarchy| hierarchy.is_v1).count() {
            0 => "v2",
            count if count == self.hierarchies.len() => "v1",
            _ => "hybrid",
        }
    }

    pub fn has_memory_on_v1(&self) -> bool {
        self.of(Controller::Memory).is_some_and(|memory| memory.is_v1)
    }

    /// Whether a plain folder stands in for the kernel, which then has no events about it.
    pub fn is_plain_folder(&self) -> bool {
        self.anchor().is_plain_folder
    }

    /// The id of the hierarchy in which a directory's presence decides whether its owner lives.
    pub fn anchor_id(&self) -> u64 {
        self.anchor().id
    }

    fn anchor(&self) -> &Hierarchy {
        &self.hierarchies[0]
    }

    fn of(&self, controller: Controller) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|hierarchy| hierarchy.controllers.contains(&controller))
    }
}

impl Hierarchy {
    fn new(
        path: PathBuf,
        id: u64,
        is_v1: bool,
        controllers: Vec<Controller>,
    ) -> Result<Self, Error> {
        let opened = fcntl::open(&path, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
            .and_then(|root| Ok((statfs::fstatfs(&root)?.filesystem_type(), root)));
        let (kind, root) =
            opened.map_err(|errno| Error::Open { path: path.clone(), source: errno.into() })?;
        let is_plain_folder =
            ![statfs::CGROUP_SUPER_MAGIC, statfs::CGROUP2_SUPER_MAGIC].contains(&kind);
        Ok(Self {
            mount: Arc::new(Mount { id, path, root, is_v1, is_plain_folder, controllers }),
            near: None,
        })
    }

    /// Opens something that exists. No link, `..` or mount leads out of the hierarchy.
    fn open(&self, directory: &str, name: &str, flags: OFlag) -> nix::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_BENEATH
            | ResolveFlag::RESOLVE_NO_SYMLINKS
            | ResolveFlag::RESOLVE_NO_XDEV;
        let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(resolve);
        match &self.near {
            Some(Near { directory: near, opened, .. }) if near == directory && !name.is_empty() => {
                let opened = opened
                    .get_or_init(|| self.open(directory, "", OFlag::O_PATH | OFlag::O_DIRECTORY));
                fcntl::openat2(opened.as_ref().map_err(|errno| *errno)?, name, how)
            }
            _ => fcntl::openat2(&self.root, ["./", directory, "/", name].concat().as_str(), how),
        }
    }
}
