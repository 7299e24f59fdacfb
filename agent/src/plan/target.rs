//! The value that each file should hold right now.

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Limit, Value},
};

use super::Pass;
use crate::ledger::{Unit, WindowKind};

/// A runtime needs about this much to start a container's first process.
const START_MEMORY: u64 = 12 << 20;
const START_PIDS: u64 = 32;

/// What one file should hold.
#[derive(Clone, Debug)]
pub struct Target {
    pub key: Key,
    /// `None` if no claim on it can be met.
    pub value: Option<Value>,
    /// `None` if the value is the one from before any claim.
    pub manager: Option<Manager>,
    /// Whether the guard is skipped.
    pub force: bool,
    /// Whether this undoes a claim that has ended.
    pub releases: bool,
    /// Whether the wanted value is set aside, so that the runtime's update can succeed.
    pub relaxed: bool,
}

pub fn targets(unit: &Unit, keys: Vec<Key>, pass: Pass<'_>) -> Vec<Target> {
    let updating = matches!(pass.open_window(unit), Some(WindowKind::Update | WindowKind::Blind));
    let target = |key: Key| {
        let claim = unit.wanted.get(&key).and_then(|want| want.claim.as_ref());
        let untouched = unit.untouched.get(&key).filter(|_| pass.world.restores());
        let claim = claim.filter(|_| untouched.is_none());
        let by_runtime = claim.is_none_or(|claim| claim.manager == Manager::Runtime);
        let baseline = untouched
            .or(unit.baselines.get(&key))
            .filter(|_| by_runtime && (!pass.world.audit || pass.world.restores()));
        let value = match (claim, baseline) {
            (Some(claim), Some(baseline)) => Some(claim.value.or(baseline)),
            (Some(claim), None) => Some(claim.value.clone()),
            (None, baseline) => baseline.cloned(),
        };
        let relaxed = updating
            && !by_runtime
            && value.as_ref().is_some_and(|value| blocks_runtime(key.file, value));
        Target {
            value: if relaxed { Some(Value::number(0)) } else { value },
            manager: claim.map(|claim| claim.manager.clone()),
            force: claim.is_some_and(|claim| claim.force),
            releases: baseline.is_some(),
            relaxed,
            key,
        }
    };
    keys.into_iter().map(target).collect()
}

/// The kernel refuses a weight while idle, and a quota below the burst, to the runtime as well.
pub(super) fn blocks_runtime(file: File, value: &Value) -> bool {
    matches!(file, File::CpuIdle | File::CpuBurst | File::CfsBurst) && *value != Value::number(0)
}

/// Whether this leaves the runtime too little to start the first process.
pub(super) fn starves_start(file: File, value: &Value) -> bool {
    let below = |least| value.limit().is_some_and(|limit| limit < Limit::At(least));
    match file {
        File::MemoryMax | File::MemoryHigh | File::MemoryLimit | File::Memsw => below(START_MEMORY),
        File::PidsMax => below(START_PIDS),
        _ => false,
    }
}
