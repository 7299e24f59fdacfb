//! The programs and their maps, once they are in the kernel.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use aya::{
    Btf, Ebpf,
    maps::{Map, MapError},
    programs::{Program, ProgramError, links::FdLink},
};
use aya_log::EbpfLogger;

use crate::{
    error::Error,
    feature::{DENY_HOOK, Hook, Mechanism},
};

/// The loaded programs and their maps. Dropping this value detaches those that are not pinned.
pub struct Programs {
    object: Ebpf,
    /// The attached programs of the observer. Before Linux 5.15 a kprobe has no link of its own, and
    /// `object` keeps it attached.
    links: Vec<(Hook, Option<FdLink>)>,
    /// The LSM program's link, which is never pinned, so that a dead agent locks nobody out.
    denial: Option<FdLink>,
}

impl Programs {
    pub(crate) fn new(object: Ebpf) -> Self {
        Self { object, links: Vec::new(), denial: None }
    }

    fn program(&mut self, name: &'static str) -> Result<&mut Program, Error> {
        self.object.program_mut(name).ok_or(Error::Incomplete(name))
    }

    /// Has the kernel verify a program.
    pub(crate) fn load(&mut self, (name, target): Hook, types: &Btf) -> Result<(), Error> {
        let loaded = match self.program(name)? {
            Program::RawTracePoint(program) => program.load(),
            Program::FEntry(program) => program.load(target, types),
            Program::FExit(program) => program.load(target, types),
            Program::KProbe(program) => program.load(),
            Program::Lsm(program) => program.load(target, types),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        loaded.map_err(|source| Error::Attach { target, source: source.into() })
    }

    /// Attaches a loaded program of the observer.
    pub(crate) fn attach_loaded(&mut self, hook: Hook) -> Result<(), Error> {
        let link = self.link(hook)?;
        self.links.push((hook, link));
        Ok(())
    }

    fn link(&mut self, (name, target): Hook) -> Result<Option<FdLink>, Error> {
        attach(self.program(name)?, target)
            .map_err(|source| Error::Attach { target, source: source.into() })
    }

    /// Detaches a program and removes it from the kernel.
    pub(crate) fn unload(&mut self, name: &str) {
        self.links.retain(|((attached, _), _)| *attached != name);
        // Unloading fails only for a program that was never loaded.
        let _ = match self.object.program_mut(name) {
            Some(Program::RawTracePoint(program)) => program.unload(),
            Some(Program::FEntry(program)) => program.unload(),
            Some(Program::FExit(program)) => program.unload(),
            Some(Program::KProbe(program)) => program.unload(),
            _ => Ok(()),
        };
    }

    /// Attaches the LSM program that [`Loader::load_denial`](crate::Loader::load_denial) has loaded.
    /// That also succeeds on a kernel that never runs it.
    pub fn attach_denial(&mut self) -> Result<(), Error> {
        // The kernel attaches to an LSM hook in the same way as for fentry.
        Mechanism::Fentry.check_ftrace()?;
        self.denial = self.link(DENY_HOOK)?;
        Ok(())
    }

    /// Detaches the LSM program, if it is attached.
    pub fn detach_denial(&mut self) {
        self.denial = None;
    }

    /// Returns whether the LSM program is attached.
    pub fn has_denial(&self) -> bool {
        self.denial.is_some()
    }

    pub(crate) fn pin_map(&self, name: &'static str, directory: &Path) -> Result<(), Error> {
        let map = self.object.map(name).ok_or(Error::Incomplete(name))?;
        map.pin(directory.join(name)).map_err(|source| Error::Pin(name, source))
    }

    /// Pins each attached program of the observer that can be pinned, and returns the first error.
    pub(crate) fn pin_links(&mut self, directory: &Path) -> Result<(), Error> {
        let mut result = Ok(());
        for (hook @ (name, _), link) in std::mem::take(&mut self.links) {
            let link = match link.map(|link| link.pin(directory.join(name))) {
                Some(Ok(pinned)) => Some(pinned.into()),
                Some(Err(source)) => {
                    result = result.and(Err(Error::Pin(name, source)));
                    // aya has closed the link.
                    self.link(hook)?
                }
                None => {
                    result = result.and(Err(Error::Unpinnable));
                    None
                }
            };
            self.links.push((hook, link));
        }
        result
    }

    /// Takes the map that has this name in `agent-ebpf`.
    pub fn take_map<M: TryFrom<Map, Error = MapError>>(
        &mut self,
        name: &'static str,
    ) -> Result<M, Error> {
        Ok(self.object.take_map(name).ok_or(Error::Incomplete(name))?.try_into()?)
    }

    /// Takes the reader of the programs' diagnostics, which passes them on to the `log` crate.
    pub fn take_logger(&mut self) -> Result<EbpfLogger<&'static dyn log::Log>, Error> {
        Ok(EbpfLogger::init(&mut self.object)?)
    }

    /// Returns how often the kernel has skipped a program, each time losing an event.
    ///
    /// The kernel skips a program while a preempted run of it is under way on the same CPU.
    pub fn skipped_runs(&self) -> u64 {
        let attached = self.links.iter().filter_map(|((name, _), _)| self.object.program(name));
        attached.filter_map(recursion_misses).sum()
    }
}

fn attach(program: &mut Program, target: &str) -> Result<Option<FdLink>, ProgramError> {
    macro_rules! link {
        ($program:ident $(, $argument:expr)*) => {{
            let id = $program.attach($($argument),*)?;
            $program.take_link(id)?
        }};
    }
    Ok(Some(match program {
        Program::RawTracePoint(program) => link!(program, target).into(),
        Program::FEntry(program) => link!(program).into(),
        Program::FExit(program) => link!(program).into(),
        Program::Lsm(program) => link!(program).into(),
        Program::KProbe(program) if aya::features().bpf_perf_link() => {
            link!(program, target, 0).try_into().map_err(|_| ProgramError::NotAttached)?
        }
        Program::KProbe(program) => return program.attach(target, 0).map(|_| None),
        _ => return Err(ProgramError::UnexpectedProgramType),
    }))
}

/// Returns `None` if the program is not loaded, or if the kernel is too old to count skipped runs.
fn recursion_misses(program: &Program) -> Option<u64> {
    let descriptor = program.fd().ok()?.as_fd().as_raw_fd();
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
    info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
}
