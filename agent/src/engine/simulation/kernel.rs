//! An observer whose events the simulation supplies.

use std::{
    collections::HashSet,
    io,
    os::fd::BorrowedFd,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
};

use cgwarden_common::CgroupId;

use crate::observer::{Event, Observer};

#[derive(Default)]
pub struct Ring {
    pub watched: HashSet<CgroupId>,
    pub ready: Vec<Event>,
    pub lost: u64,
}

#[derive(Clone, Default)]
pub struct Kernel(Arc<Mutex<Ring>>);

impl Kernel {
    pub fn ring(&self) -> MutexGuard<'_, Ring> {
        self.0.lock().unwrap()
    }
}

impl Observer for Kernel {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn watch(&mut self, id: CgroupId, _: &Path) -> io::Result<()> {
        self.ring().watched.insert(id);
        Ok(())
    }

    fn unwatch(&mut self, id: CgroupId) {
        self.ring().watched.remove(&id);
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        events.append(&mut self.ring().ready);
        false
    }

    fn lost(&mut self) -> u64 {
        self.ring().lost
    }
}
