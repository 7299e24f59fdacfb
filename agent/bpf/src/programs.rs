//! The programs and their maps, once they are in the kernel.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
};

use aya::{
    Ebpf,
    maps::{Map, MapError},
    programs::Program,
};
use aya_log::EbpfLogger;

use crate::error::Error;

/// The loaded programs and their maps. Dropping this value detaches the programs.
pub struct Programs(pub(crate) Ebpf);

impl Programs {
    /// Takes the map that has this name in `agent-ebpf`.
    pub fn take_map<M: TryFrom<Map, Error = MapError>>(
        &mut self,
        name: &'static str,
    ) -> Result<M, Error> {
        Ok(self.0.take_map(name).ok_or(Error::Incomplete(name))?.try_into()?)
    }

    /// Takes the reader of the programs' diagnostics, which passes them on to the `log` crate.
    pub fn take_logger(&mut self) -> Result<EbpfLogger<&'static dyn log::Log>, Error> {
        Ok(EbpfLogger::init(&mut self.0)?)
    }

    /// Returns how often the kernel has skipped a program, each time losing an event.
    ///
    /// The kernel skips a program while a preempted run of it is under way on the same CPU.
    pub fn skipped_runs(&self) -> u64 {
        self.0.programs().filter_map(|(_, program)| recursion_misses(program)).sum()
    }
}

/// Returns `None` if the program is not loaded, or if the kernel is too old to count skipped runs.
fn recursion_misses(program: &Program) -> Option<u64> {
    let descriptor = program.fd().ok()?.as_fd().as_raw_fd();
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
    info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
}
