//! Loads the object into the kernel, and attaches its programs one feature at a time.

use std::{fs, os::unix::fs::MetadataExt};

use aya::{Btf, EbpfLoader, VerifierLogLevel};
use cgwarden_common::Parameters;
use nix::sys::resource::{self, Resource};

use crate::{
    error::Error,
    feature::{DENY_HOOK, Feature, FeatureResult, Hook, KILL_FUNCTION, Mechanism, ProgramResult},
    kernel::Layout,
    programs::Programs,
};

/// `cargo xtask build-ebpf` compiles this file from `agent-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../observer.o");

/// The settings that are fixed when the programs are loaded.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The size in bytes of the ring buffer that carries the events. It is rounded up to a page.
    pub buffer: u32,
    /// Whether the memory controller is on a cgroup v1 hierarchy.
    pub memory_on_v1: bool,
    /// Whether the programs send diagnostics, to be read through [`Programs::take_logger`].
    pub diagnostics: bool,
}

/// The loaded object, with what it takes to attach its programs. That takes megabytes, so call
/// [`Self::finish`] afterwards.
pub struct Loader {
    /// The object's maps can be taken at any time.
    pub programs: Programs,
    layout: Layout,
    types: Btf,
}

impl Programs {
    /// Loads the object, and tries to attach every feature with its best mechanism.
    ///
    /// An error means that no feature can work. Otherwise each feature has a result of its own.
    pub fn attach(options: Options) -> Result<(Self, Vec<FeatureResult>), Error> {
        let mut loader = Loader::new(options)?;
        let results = Feature::ALL.map(|feature| loader.attach(feature, feature.mechanisms()[0]));
        Ok((loader.finish(), results.into()))
    }
}

impl Loader {
    /// Creates the maps. The programs ignore the writes of the calling process.
    pub fn new(options: Options) -> Result<Self, Error> {
        let namespace = fs::metadata("/proc/self/ns/pid").map_err(Error::Namespace)?;
        let layout = Layout::read(options.memory_on_v1)?;
        let parameters = Parameters {
            pid_namespace_device: namespace.dev(),
            pid_namespace_inode: namespace.ino(),
            agent_pid: std::process::id(),
            ..layout.parameters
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
            // A log of every instruction can take minutes for a program that the verifier rejects.
            .verifier_log_level(VerifierLogLevel::STATS)
            .load(OBJECT)?;
        Ok(Self { programs: Programs::new(loaded), layout, types: Btf::from_sys_fs()? })
    }

    /// Attaches the programs of a feature, and leaves them attached only if all of them succeed.
    pub fn attach(&mut self, feature: Feature, mechanism: Mechanism) -> FeatureResult {
        let supported =
            self.layout.check(feature, mechanism).and_then(|()| mechanism.check_ftrace());
        FeatureResult { feature, programs: supported.map(|()| self.attach_all(feature, mechanism)) }
    }

    fn attach_all(&mut self, feature: Feature, mechanism: Mechanism) -> Vec<ProgramResult> {
        let mut results = Vec::new();
        for &(name, target) in feature.hooks(mechanism) {
            if target == KILL_FUNCTION && self.layout.parameters.sees_kills == 0 {
                continue;
            }
            let attached = self.attach_one((name, target));
            let has_failed = attached.is_err();
            results.push(ProgramResult { name, attached });
            if has_failed {
                self.detach(feature, mechanism);
                break;
            }
        }
        results
    }

    /// Detaches the programs of a feature.
    pub fn detach(&mut self, feature: Feature, mechanism: Mechanism) {
        feature.hooks(mechanism).iter().rev().for_each(|(name, _)| self.programs.unload(name));
    }

    /// Runs `test` while a program of this kind is attached that sends a record of the kind
    /// `CANARY` whenever this process sets a thread's name.
    pub fn with_canary<T>(
        &mut self,
        mechanism: Mechanism,
        test: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let result = self.attach_one(mechanism.canary()).map(|()| test());
        self.programs.unload(mechanism.canary().0);
        result
    }

    /// Loads the LSM program, which takes more privileges than [`Programs::attach_denial`] does.
    pub fn load_denial(&mut self) -> Result<(), Error> {
        self.layout.check_denial()?;
        self.programs.load(DENY_HOOK, &self.types)
    }

    /// Returns the programs, which stay attached as long as they live.
    pub fn finish(self) -> Programs {
        self.programs
    }

    fn attach_one(&mut self, hook: Hook) -> Result<(), Error> {
        self.programs.load(hook, &self.types)?;
        self.programs.attach_loaded(hook)
    }
}
