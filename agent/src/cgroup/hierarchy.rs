//! One mounted cgroup hierarchy, and the confined way in which its files are opened.

use std::{
    collections::VecDeque,
    io,
    ops::Deref,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use cgwarden_model::setting::{Controller, File};
use litemap::LiteMap;
use nix::{
    dir::{Dir, Type},
    errno::Errno,
    fcntl::{self, OFlag, OpenHow, ResolveFlag},
    sys::{
        stat::{self, Mode},
        statfs, uio,
    },
    unistd,
};

/// A walk of the tree stops after this many directories.
const MAX_VISITS: usize = 50_000;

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

#[derive(Debug)]
pub(super) struct Hierarchy {
    mount: Arc<Mount>,
    cached: Option<CachedDir>,
}

/// What a cache opens only once, at its first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeptOpen {
    Directory,
    /// The files of the settings and of the usage that they limit.
    Files,
    DirectoryAndFiles,
}

#[derive(Debug)]
struct CachedDir {
    directory: String,
    opened: Option<OnceLock<nix::Result<OwnedFd>>>,
    files: Option<Mutex<LiteMap<String, Arc<OwnedFd>>>>,
}

impl Deref for Hierarchy {
    type Target = Mount;

    fn deref(&self) -> &Mount {
        &self.mount
    }
}

#[derive(Debug)]
pub(super) struct Mount {
    /// The hierarchy's id in `/proc/self/cgroup`, which is 0 on v2.
    pub id: u64,
    pub path: PathBuf,
    root: OwnedFd,
    pub is_v1: bool,
    /// A plain folder stands in for the kernel in tests and benchmarks.
    pub is_plain_folder: bool,
    /// The controllers that have settings. A hierarchy such as the freezer's has none.
    pub controllers: Vec<Controller>,
}

impl Hierarchy {
    pub(super) fn new(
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
            cached: None,
        })
    }

    /// Opens an existing file or directory. No link, `..` or mount can lead out of the hierarchy.
    pub(super) fn open(&self, directory: &str, name: &str, flags: OFlag) -> nix::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_BENEATH
            | ResolveFlag::RESOLVE_NO_SYMLINKS
            | ResolveFlag::RESOLVE_NO_XDEV;
        let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(resolve);
        match &self.cached {
            Some(CachedDir { directory: cached, opened: Some(opened), .. })
                if cached == directory && !name.is_empty() =>
            {
                let opened = opened
                    .get_or_init(|| self.open(directory, "", OFlag::O_PATH | OFlag::O_DIRECTORY));
                fcntl::openat2(opened.as_ref().map_err(|errno| *errno)?, name, how)
            }
            _ => fcntl::openat2(&self.root, ["./", directory, "/", name].concat().as_str(), how),
        }
    }

    /// Returns a copy with a cache for `directory`. A file of a plain folder is never kept open,
    /// because each write has to truncate it.
    pub(super) fn caching(&self, directory: &str, kept: KeptOpen) -> Self {
        let opened = (kept != KeptOpen::Files).then(OnceLock::new);
        let files = (kept != KeptOpen::Directory && !self.is_plain_folder).then(Mutex::default);
        let cached = Some(CachedDir { directory: directory.into(), opened, files });
        Self { mount: Arc::clone(&self.mount), cached }
    }

    pub(super) fn inode(&self, directory: &str) -> Option<u64> {
        let opened = self.open(directory, "", OFlag::O_PATH | OFlag::O_DIRECTORY).ok()?;
        stat::fstat(opened).ok().map(|stat| stat.st_ino)
    }

    pub(super) fn children(&self, directory: &str) -> Vec<String> {
        let Ok(listing) = self.open(directory, "", OFlag::O_DIRECTORY).and_then(Dir::from_fd)
        else {
            return Vec::new();
        };
        let entries = listing
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type() == Some(Type::Directory));
        let names = entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
        names.filter(|name| name != "." && name != "..").collect()
    }

    /// Returns `start` and the directories below it, the shallowest first.
    pub(super) fn walk(&self, start: &str) -> impl Iterator<Item = String> + use<'_> {
        let mut queue = VecDeque::from([start.to_owned()]);
        let visit = move || {
            let directory = queue.pop_front()?;
            let below = |name| format!("{directory}/{name}").trim_start_matches('/').to_owned();
            queue.extend(self.children(&directory).into_iter().map(below));
            Some(directory)
        };
        std::iter::from_fn(visit).take(MAX_VISITS)
    }

    /// Opens a setting's file. Opening is the slowest part of a repair, so a cached descriptor is
    /// used if there is one.
    pub(super) fn open_setting(
        &self,
        directory: &str,
        file: File,
        flags: OFlag,
    ) -> nix::Result<Arc<OwnedFd>> {
        self.open_cached(directory, file.to_string(), flags, OFlag::O_RDWR)
    }

    /// Opens the file that has the usage. With a cache, the write need not wait until it is closed.
    pub(super) fn open_usage(&self, directory: &str, name: String) -> nix::Result<Arc<OwnedFd>> {
        self.open_cached(directory, name, OFlag::O_RDONLY, OFlag::O_RDONLY)
    }

    /// Opens a file with `cached_flags` if it can be kept open so, and otherwise with `flags`.
    fn open_cached(
        &self,
        directory: &str,
        name: String,
        flags: OFlag,
        cached_flags: OFlag,
    ) -> nix::Result<Arc<OwnedFd>> {
        let open = |flags| self.open(directory, &name, flags).map(Arc::new);
        let cached = self.cached.as_ref().filter(|cached| cached.directory == directory);
        let Some(files) = cached.and_then(|cached| cached.files.as_ref()) else {
            return open(flags);
        };
        let mut files = files.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(opened) = files.get(&name) {
            return Ok(Arc::clone(opened));
        }
        // The tree may be mounted read-only, for an audit.
        let Ok(opened) = open(cached_flags) else { return open(flags) };
        files.insert(name, Arc::clone(&opened));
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

/// Reads a file from its start, wherever an earlier use left its offset.
pub(super) fn read_whole(file: &OwnedFd) -> nix::Result<String> {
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

/// Returns one number from a file of `name number` lines.
pub(super) fn entry(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
