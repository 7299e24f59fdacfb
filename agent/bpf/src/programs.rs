//! Loads the object into the kernel and attaches its programs.

use std::{
    fs,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
};

use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::{Map, MapError},
    programs::{Program, ProgramError},
};
use aya_log::EbpfLogger;
use cgwarden_common::Parameters;
use nix::sys::resource::{self, Resource};

use crate::{
    error::Error,
    feature::{Feature, FeatureResult, KILL_FUNCTION, ProgramResult},
    kernel::Layout,
};

/// `cargo xtask build-ebpf` compiles this file from `agent-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../observer.o");

/// The settings that are fixed when the programs are loaded.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The size in bytes of the ring buffer that carries the events.
    pub buffer: u32,
    /// Whether the memory controller is on a cgroup v1 hierarchy.
    pub memory_on_v1: bool,
    /// Whether the programs send diagnostics, to be read through [`Programs::take_logger`].
    pub diagnostics: bool,
}

/// The loaded programs and their maps. Dropping this value detaches the programs.
pub struct Programs(Ebpf);

impl Programs {
    /// Loads the object, and tries to attach every feature.
    ///
    /// An error means that no feature can work. Otherwise each feature has a result of its own.
    /// The programs ignore the writes of the calling process.
    pub fn attach(options: Options) -> Result<(Self, Vec<FeatureResult>), Error> {
        let namespace = fs::metadata("/proc/self/ns/pid").map_err(Error::Namespace)?;
        let Layout { parameters, features } = Layout::read(options.memory_on_v1)?;
        let parameters = Parameters {
            pid_namespace_device: namespace.dev(),
            pid_namespace_inode: namespace.ino(),
            agent_pid: std::process::id(),
            ..parameters
        };
        // Before Linux 5.11, maps count as locked memory. If the limit cannot be raised and is too
        // low, loading fails with its own error.
        let _ = resource::setrlimit(
            Resource::RLIMIT_MEMLOCK,
            resource::RLIM_INFINITY,
            resource::RLIM_INFINITY,
        );
        // The programs log only at debug level. Level 0 turns that code off inside the kernel.
        let log_level = if options.diagnostics { aya_log::Level::Debug as u8 } else { 0 };
        let loaded = EbpfLoader::new()
            .override_global(aya_log::LEVEL, &log_level, true)
            .override_global("PARAMETERS", bytemuck::bytes_of(&parameters), true)
            .map_max_entries("EVENTS", options.buffer)
            .load(OBJECT)?;
        let (mut programs, types) = (Self(loaded), Btf::from_sys_fs()?);
        let results = features.map(|(feature, supported)| FeatureResult {
            feature,
            programs: supported.map(|()| programs.attach_feature(feature, &parameters, &types)),
        });
        Ok((programs, results.into()))
    }

    /// Tries every program of a feature, and leaves them attached only if all of them succeed.
    fn attach_feature(
        &mut self,
        feature: Feature,
        parameters: &Parameters,
        types: &Btf,
    ) -> Vec<ProgramResult> {
        let mut results = Vec::new();
        for &(name, target) in feature.programs() {
            if target == KILL_FUNCTION && parameters.sees_kills == 0 {
                continue;
            }
            let attached = match self.0.program_mut(name) {
                Some(program) => attach(program, target, types)
                    .map_err(|source| Error::Attach { target, source: source.into() }),
                None => Err(Error::Incomplete(name)),
            };
            results.push(ProgramResult { name, attached });
        }
        if results.iter().any(|program| program.attached.is_err()) {
            for ProgramResult { name, .. } in &results {
                // Unloading fails only for a program that was never loaded.
                let _ = self.0.program_mut(name).map(unload);
            }
        }
        results
    }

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

fn attach(program: &mut Program, target: &str, types: &Btf) -> Result<(), ProgramError> {
    match program {
        Program::RawTracePoint(program) => {
            program.load().and_then(|()| program.attach(target)).map(drop)
        }
        Program::FEntry(program) => {
            program.load(target, types).and_then(|()| program.attach()).map(drop)
        }
        Program::FExit(program) => {
            program.load(target, types).and_then(|()| program.attach()).map(drop)
        }
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// Detaches a program and removes it from the kernel.
fn unload(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        Program::RawTracePoint(program) => program.unload(),
        Program::FEntry(program) => program.unload(),
        Program::FExit(program) => program.unload(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// Returns `None` if the program is not loaded, or if the kernel is too old to count skipped runs.
fn recursion_misses(program: &Program) -> Option<u64> {
    let descriptor = program.fd().ok()?.as_fd().as_raw_fd();
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
    info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
}
