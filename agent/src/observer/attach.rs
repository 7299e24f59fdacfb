//! Attaches each feature's programs with the best mechanism that passes a self-test.

use std::{thread, time::Duration};

use aya::maps::{MapData, RingBuf};
use cgwarden_bpf::{Error, Feature, Loader, Mechanism, Options, PinDir, ProgramResult};
use cgwarden_common::{LOG_TARGET, kind};
use nix::sys::prctl;

use super::{
    choice::{Choice, Preference, Reason},
    ebpf::Ebpf,
};
use crate::cgroup::Tree;

/// The result of trying every feature.
pub struct Attached {
    /// This is `None` if no feature uses eBPF.
    pub(super) ebpf: Option<Ebpf>,
    pub choices: [Choice; 3],
    /// The result for each program that was tried.
    pub programs: Vec<ProgramResult>,
    /// Why some or all of the programs are not pinned, although that was asked for.
    pub pin_problem: Option<String>,
}

impl Attached {
    /// `buffer` is the size of the ring buffer in bytes. Set up logging first: the programs send
    /// diagnostics only if the log shows debug level for them at this point.
    ///
    /// With `pins`, the programs are pinned there, and take over from those of earlier agents.
    pub fn new(tree: &Tree, preference: Preference, buffer: u32, pins: Option<&PinDir>) -> Self {
        if preference == Preference::Inotify || tree.is_plain_folder() {
            let reason = Reason { cause: "load", text: "the cgroup root is a plain folder".into() };
            return Self::without_ebpf(preference, &reason);
        }
        Self::with_ebpf(tree, preference, buffer, pins)
            .unwrap_or_else(|error| Self::without_ebpf(preference, &Reason::from(&error)))
    }

    fn without_ebpf(preference: Preference, reason: &Reason) -> Self {
        let choose = |feature| Choice::make(feature, preference, |_| Err(reason.clone()));
        let choices = Feature::ALL.map(choose);
        Self { ebpf: None, choices, programs: Vec::new(), pin_problem: None }
    }

    fn with_ebpf(
        tree: &Tree,
        preference: Preference,
        buffer: u32,
        pins: Option<&PinDir>,
    ) -> Result<Self, Error> {
        let diagnostics = log::log_enabled!(target: LOG_TARGET, log::Level::Debug);
        let mut loader =
            Loader::new(Options { buffer, memory_on_v1: tree.has_memory_on_v1(), diagnostics })?;
        let mut pinned = pins.map_or(Ok(()), |pins| pins.pin_maps(&loader.programs));
        let ring = loader.programs.take_map("EVENTS")?;
        let mut trial = Trial { tree, loader, ring, proven: Vec::new(), programs: Vec::new() };
        let choices = Feature::ALL.map(|feature| {
            Choice::make(feature, preference, |mechanism| trial.attach(feature, mechanism))
        });
        let Trial { mut loader, ring, programs, .. } = trial;
        if choices.iter().all(|choice| choice.mechanism.is_none()) {
            return Ok(Self { ebpf: None, choices, programs, pin_problem: None });
        }
        let denial = loader.load_denial();
        let mut ebpf = Ebpf::new(loader.finish(), ring, denial)?;
        if let Some(pins) = pins {
            pinned = pinned.and_then(|()| pins.pin_links(ebpf.programs()));
            pins.open_earlier().into_iter().for_each(|earlier| ebpf.take_over(earlier));
        }
        let pin_problem = pinned.err().map(|error| Reason::from(&error).text);
        Ok(Self { ebpf: Some(ebpf), choices, programs, pin_problem })
    }
}

struct Trial<'a> {
    tree: &'a Tree,
    loader: Loader,
    ring: RingBuf<MapData>,
    /// The mechanisms with which a program has been seen to run.
    proven: Vec<Mechanism>,
    programs: Vec<ProgramResult>,
}

impl Trial<'_> {
    fn attach(&mut self, feature: Feature, mechanism: Mechanism) -> Result<(), Reason> {
        let programs = self.loader.attach(feature, mechanism).programs;
        let programs = programs.map_err(|error| Reason::from(&error))?;
        let failure = programs.iter().find_map(|one| one.attached.as_ref().err()).map(Reason::from);
        self.programs.extend(programs);
        if let Some(reason) = failure {
            return Err(reason);
        }
        if let Err(error) = self.self_test(feature, mechanism) {
            self.loader.detach(feature, mechanism);
            return Err(Reason::from(&error));
        }
        self.proven.push(mechanism);
        Ok(())
    }

    /// Checks that the programs run. Only a write can be caused without harm, so the other features
    /// are judged by another program of the same kind.
    fn self_test(&mut self, feature: Feature, mechanism: Mechanism) -> Result<(), Error> {
        let Self { tree, loader, ring, proven, .. } = self;
        if feature == Feature::Writes && tree.write_nothing() {
            return expect_record(ring, kind::SELF_TEST, || _ = tree.write_nothing());
        }
        if proven.contains(&mechanism) {
            return Ok(());
        }
        // Neither call fails for the calling thread, and the name stays the same.
        let set_own_name = || _ = prctl::get_name().map(|name| prctl::set_name(&name));
        loader.with_canary(mechanism, || expect_record(ring, kind::CANARY, set_own_name))?
    }
}

/// Causes an event until a record of this kind shows in the ring buffer, which is empty afterwards.
fn expect_record(ring: &mut RingBuf<MapData>, kind: u32, cause: impl Fn()) -> Result<(), Error> {
    // The kernel skips a program now and then, while a preempted run of it is under way.
    const TRIES: usize = 10;
    for _ in 0..TRIES {
        cause();
        let mut has_run = false;
        // Nothing is watched yet, so any other record is an OOM kill, which the counters show too.
        while let Some(record) = ring.next() {
            has_run |= record.starts_with(&kind.to_ne_bytes());
        }
        if has_run {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(Error::NotRunning)
}
