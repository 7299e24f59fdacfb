//! The observer that the agent runs: eBPF for the features that can use it, and inotify for the rest.

use std::{io, os::fd::BorrowedFd, path::Path};

use cgwarden_bpf::Feature;
use cgwarden_common::CgroupId;

use super::{
    attach::Attached,
    backend::{Denier, Observer, WriteCounts},
    choice::Choice,
    event::Event,
    inotify::Inotify,
};
use crate::clock::Time;

pub struct Combined {
    parts: Vec<Box<dyn Observer>>,
    choices: [Choice; 3],
}

impl Combined {
    /// Starts inotify for the features that have no programs attached. `on_log_error` is called if
    /// the kernel's log is needed and cannot be read.
    pub fn new(
        Attached { ebpf, choices, .. }: Attached,
        reads_kernel_log: bool,
        on_log_error: impl FnOnce(io::Error),
    ) -> io::Result<Self> {
        let mut parts: Vec<Box<dyn Observer>> = Vec::new();
        if let Some(ebpf) = ebpf {
            parts.push(Box::new(ebpf));
        }
        let without_ebpf = choices.iter().filter(|choice| choice.mechanism.is_none());
        let features: Vec<_> = without_ebpf.map(|choice| choice.feature).collect();
        if !features.is_empty() {
            let needs_log = reads_kernel_log && features.contains(&Feature::Oom);
            let mut inotify = Inotify::new(features)?;
            if needs_log && let Err(error) = inotify.read_kernel_log() {
                on_log_error(error);
            }
            parts.push(Box::new(inotify));
        }
        Ok(Self { parts, choices })
    }
}

impl Observer for Combined {
    fn choices(&self) -> &[Choice] {
        &self.choices
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.parts.iter().flat_map(|part| part.descriptors()).collect()
    }

    fn watch(&mut self, id: CgroupId, path: &Path) -> io::Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.watch(id, path))
    }

    fn unwatch(&mut self, id: CgroupId) {
        self.parts.iter_mut().for_each(|part| part.unwatch(id));
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        self.parts.iter_mut().fold(false, |has_more, part| part.poll(events) | has_more)
    }

    fn lost(&mut self) -> u64 {
        self.parts.iter_mut().map(|part| part.lost()).sum()
    }

    fn take_earlier_writes(&mut self) -> Vec<Event> {
        self.parts.iter_mut().flat_map(|part| part.take_earlier_writes()).collect()
    }

    fn merged_due(&self) -> Option<Time> {
        self.parts.iter().find_map(|part| part.merged_due())
    }

    fn collect_merged(&mut self, events: &mut Vec<Event>) {
        self.parts.iter_mut().for_each(|part| part.collect_merged(events));
    }

    fn write_counts(&self) -> Option<WriteCounts> {
        self.parts.iter().find_map(|part| part.write_counts())
    }

    fn denier(&mut self) -> Option<&mut dyn Denier> {
        self.parts.iter_mut().find_map(|part| part.denier())
    }
}
