//! The observer for the features that cannot use eBPF.
//!
//! inotify does not say which process wrote a file. This observer learns of OOM kills from the
//! kernel log and from changes to `memory.events`.

use std::{
    collections::HashMap,
    ffi::OsString,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use cgwarden_bpf::Feature;
use cgwarden_common::CgroupId;
use nix::sys::inotify::{self, AddWatchFlags as Mask, InitFlags, InotifyEvent, WatchDescriptor};

use super::{
    backend::{BATCH, Observer},
    event::Event,
    kmsg::KernelLog,
};

/// Observes cgroups through inotify watches on their directories.
pub struct Inotify {
    kernel: inotify::Inotify,
    /// The features whose events it reports.
    features: Vec<Feature>,
    directories: HashMap<WatchDescriptor, Directory>,
    /// For each watched cgroup, the watch on its own directory and the watch on its parent.
    watches: HashMap<CgroupId, [WatchDescriptor; 2]>,
    log: Option<KernelLog>,
    overflows: u64,
}

/// A directory with an inotify watch: a watched cgroup, the parent of one, or both.
///
/// Parents are watched because the kernel reports a cgroup's removal promptly only to its parent.
#[derive(Default)]
struct Directory {
    /// The directory's own id, if it is a watched cgroup.
    id: Option<CgroupId>,
    /// The watched cgroups in this directory, by name.
    children: HashMap<OsString, CgroupId>,
}

impl Inotify {
    pub fn new(features: Vec<Feature>) -> io::Result<Self> {
        Ok(Self {
            features,
            kernel: inotify::Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?,
            directories: HashMap::new(),
            watches: HashMap::new(),
            log: None,
            overflows: 0,
        })
    }

    /// Opens the kernel log, from which the observer learns the victims of OOM kills.
    pub fn read_kernel_log(&mut self) -> io::Result<()> {
        self.log = Some(KernelLog::open()?);
        Ok(())
    }

    fn add(&self, path: &Path, mask: Mask) -> io::Result<WatchDescriptor> {
        let add_to_mask = Mask::from_bits_retain(nix::libc::IN_MASK_ADD);
        Ok(self
            .kernel
            .add_watch(path, mask | add_to_mask | Mask::IN_ONLYDIR | Mask::IN_DONT_FOLLOW)?)
    }

    fn is_wanted(&self, event: &Event) -> bool {
        let has = |feature| self.features.contains(&feature);
        match event {
            Event::Written { file, .. } if file == "memory.events" => has(Feature::Oom),
            Event::Written { .. } => has(Feature::Writes),
            _ => has(Feature::Lifecycle),
        }
    }

    fn translate(&mut self, event: InotifyEvent) -> Option<Event> {
        self.overflows += u64::from(event.mask.contains(Mask::IN_Q_OVERFLOW));
        let (directory, name) = (self.directories.get(&event.wd)?, event.name?);
        if event.mask.contains(Mask::IN_DELETE) {
            return directory.children.get(&name).copied().map(Event::Removed);
        }
        let (cgroup, name) = (directory.id?, name.into_string().ok()?);
        match (event.mask.contains(Mask::IN_ISDIR), event.mask.contains(Mask::IN_CREATE)) {
            (true, true) => Some(Event::Created { parent: cgroup, name }),
            (true, false) => None,
            (false, _) => {
                Some(Event::Written { cgroup, file: name, time: None, writer: None, text: None })
            }
        }
    }
}

impl Observer for Inotify {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [self.kernel.as_fd()].into_iter().chain(self.log.as_ref().map(AsFd::as_fd)).collect()
    }

    fn watch(&mut self, id: CgroupId, path: &Path) -> io::Result<()> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let parent = self.add(parent, Mask::IN_DELETE)?;
        let own = self.add(path, Mask::IN_MODIFY | Mask::IN_CREATE)?;
        self.directories.entry(parent).or_default().children.insert(name.into(), id);
        self.directories.entry(own).or_default().id = Some(id);
        self.watches.insert(id, [own, parent]);
        Ok(())
    }

    fn unwatch(&mut self, id: CgroupId) {
        for descriptor in self.watches.remove(&id).into_iter().flatten() {
            let Some(directory) = self.directories.get_mut(&descriptor) else { continue };
            directory.id.take_if(|own| *own == id);
            directory.children.retain(|_, child| *child != id);
            if directory.id.is_none() && directory.children.is_empty() {
                self.directories.remove(&descriptor);
                // The kernel may have dropped the watch along with its directory.
                let _ = self.kernel.rm_watch(descriptor);
            }
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        if let Some(log) = &mut self.log {
            log.poll(events);
        }
        let mut taken = 0;
        while taken < BATCH {
            let Ok(batch) = self.kernel.read_events() else { return false };
            taken += batch.len();
            for event in batch {
                events.extend(self.translate(event).filter(|event| self.is_wanted(event)));
            }
        }
        true
    }

    fn lost(&mut self) -> u64 {
        self.overflows
    }
}
