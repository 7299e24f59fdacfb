//! The value that each file should have right now.

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Limit, Status, Value},
};

use super::{
    context::PlanContext,
    mode::{Purpose, WritePolicy, write_policy},
};
use crate::ledger::{CgroupState, Window, WindowKind, Winner};

/// A runtime needs about this much memory and this many pids to start a container's first process.
const START_MEMORY: u64 = 12 << 20;
const START_PIDS: u64 = 32;

/// The value that one file should have right now. It is the desired value, unless an ended claim
/// is being undone or the runtime's update needs the setting off.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Target {
    pub key: Key,
    /// This is `None` if no claim on the setting can be met.
    pub value: Option<Value>,
    /// This is `None` if the value is the baseline.
    pub manager: Option<Manager>,
    /// Whether the value is written without asking the guard.
    pub force: bool,
    /// Whether the value undoes a claim that has ended.
    pub releases: bool,
    /// Whether the desired value is set aside, so that the runtime's update can succeed.
    pub relaxed: bool,
    /// Whether the value takes the place of a `memory.high` that has stalled the workload.
    pub lifts: bool,
    /// How the value falls short of the desired one, because of the cgroup's other files.
    pub shortfall: Option<String>,
    /// The desired value and the reason why it has to wait, if `value` is the one that is kept meanwhile.
    pub waiting: Option<Box<(Value, Status)>>,
}

impl Target {
    /// Returns the target of a setting that is in force, with nothing under way.
    pub(super) fn of_winner(key: Key, winner: &Winner) -> Self {
        Self {
            key,
            value: Some(winner.value.clone()),
            manager: Some(winner.manager.clone()),
            force: winner.force,
            releases: false,
            relaxed: false,
            lifts: false,
            shortfall: None,
            waiting: None,
        }
    }

    pub(super) fn is_runtime_value(&self) -> bool {
        self.manager == Some(Manager::Runtime)
    }

    /// Returns the reason for writing the value.
    pub(super) fn purpose(&self) -> Purpose {
        if self.relaxed {
            Purpose::MakeWayForUpdate
        } else if self.releases {
            Purpose::Release
        } else if self.is_runtime_value() {
            Purpose::RuntimeValue
        } else {
            Purpose::Claim
        }
    }
}

pub fn targets(cgroup: &CgroupState, keys: Vec<Key>, context: PlanContext<'_>) -> Vec<Target> {
    let is_updating =
        matches!(context.open_window(cgroup), Some(WindowKind::Update | WindowKind::Blind));
    let awaits_retry = is_updating && cgroup.window().is_some_and(Window::awaits_retry);
    // In audit mode a baseline is kept for a later run that enforces.
    let may_release =
        write_policy(context.mode, cgroup.is_paused(), Purpose::Release) != WritePolicy::Audited;
    let target = |key: Key| {
        let known = cgroup.known(&key);
        let (winner, baseline) = match known.untouched.as_deref() {
            Some(untouched) if context.mode.restores() => (None, Some(untouched)),
            _ => {
                let winner = cgroup.desired().get(&key).and_then(|desired| desired.winner.as_ref());
                (winner, known.baseline.as_ref())
            }
        };
        let is_claimed = winner.is_some_and(|winner| winner.manager != Manager::Runtime);
        let baseline = if may_release && !is_claimed { baseline } else { None };
        let value = match (winner, baseline) {
            (Some(winner), Some(baseline)) => Some(winner.value.or(baseline)),
            (Some(winner), None) => Some(winner.value.clone()),
            (None, baseline) => baseline.cloned(),
        };
        let making_way = match &value {
            Some(value) if is_updating && is_claimed && blocks_runtime(key.file, value) => {
                Some(Value::number(0))
            }
            Some(_) if awaits_retry && key.file == File::CfsQuota => cgroup.quota_before_raise(),
            _ => None,
        };
        let relaxed = making_way.is_some();
        Target {
            value: making_way.or(value),
            manager: winner.map(|winner| winner.manager.clone()),
            force: winner.is_some_and(|winner| winner.force)
                && (key.file != File::MemoryHigh || cgroup.lift.is_none()),
            lifts: false,
            releases: baseline.is_some(),
            relaxed,
            shortfall: None,
            waiting: None,
            key,
        }
    };
    keys.into_iter().map(target).collect()
}

/// Whether this value can make the runtime's own writes fail. The kernel refuses a weight while
/// the cgroup is idle, and a quota below the burst.
pub(super) fn blocks_runtime(file: File, value: &Value) -> bool {
    file.is_idle_or_burst() && *value != Value::number(0)
}

/// Whether this value leaves the runtime too little to start the container's first process.
pub fn starves_start(file: File, value: &Value) -> bool {
    let below = |least| value.limit().is_some_and(|limit| limit < Limit::At(least));
    match file {
        File::MemoryMax | File::MemoryHigh | File::MemoryLimit | File::Memsw => below(START_MEMORY),
        File::PidsMax => below(START_PIDS),
        _ => false,
    }
}
