//! Decides ahead of a foreign write how it is repaired, so that the write can come first.
//!
//! An entry is a shortcut to what [`decide`](super::decide()) and [`order`](super::order()) would
//! give. There is only one where nothing but the foreign value is needed for that.

use cgwarden_model::{
    policy::Manager,
    setting::{Curve, File, Key, Limit, State, Value},
};

use super::{
    context::{Connections, PlanContext},
    decide::is_over_budget,
    decision::{Action, Decision, Mismatch, Resizer},
    mode::{Mode, Purpose, WritePolicy, write_policy},
    order::WriteStep,
    target::Target,
};
use crate::{
    clock::Time,
    ledger::{CgroupState, Desired, ForeignWrite, SettingState},
};

/// The kernel takes any amount below this as it is written.
const LARGEST_PLAIN_AMOUNT: u64 = 1 << 60;

/// The ready-made repairs of one cgroup.
#[derive(Debug)]
pub struct RepairEntries {
    made_under: Circumstances,
    /// When the agent last read or wrote the files. An earlier write may have been repaired already.
    verified_at: Time,
    entries: Box<[RepairEntry]>,
}

/// Everything outside a setting's own state that an entry depends on. The generation changes with
/// every window, pause and claim, so no entry outlives one of those or the mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Circumstances {
    generation: u64,
    mode: Mode,
    connections: Connections,
    curve: Curve,
    can_miss_resize: bool,
}

#[derive(Debug)]
struct RepairEntry {
    file: File,
    text: Box<str>,
    /// The limit, if the guard has to look at the usage first.
    guarded: Option<u64>,
}

/// A repair that can be written at once.
#[derive(Debug)]
pub struct Repair {
    pub step: WriteStep,
    pub decision: Decision,
    guarded: Option<u64>,
}

impl Repair {
    /// Whether the guard surely agrees and nothing has to be reclaimed. It is asked even if the
    /// foreign value was lower, because a later write may have let the usage grow.
    pub fn is_safe(&self, usage: impl FnOnce() -> Option<u64>) -> bool {
        self.guarded.is_none_or(|limit| usage().is_some_and(|usage| usage <= limit))
    }
}

impl Circumstances {
    fn of(cgroup: &CgroupState, resizer: Resizer<'_>, context: PlanContext<'_>) -> Self {
        let PlanContext { mode, connections, curve, .. } = context;
        let can_miss_resize = match resizer {
            Resizer::Runtime(runtime) => runtime.bypasses_proxy && !connections.nri,
            Resizer::Kubelet | Resizer::Nobody => false,
            Resizer::Tier(_) => true,
        };
        let can_miss_resize = can_miss_resize || cgroup.after_downtime;
        Self { generation: cgroup.generation(), mode, connections, curve, can_miss_resize }
    }
}

impl RepairEntries {
    /// Makes the entries of a cgroup that has just been reconciled. No other function makes one.
    pub fn new(
        cgroup: &CgroupState,
        resizer: Resizer<'_>,
        context: PlanContext<'_>,
    ) -> Option<Self> {
        let made_under = Circumstances::of(cgroup, resizer, context);
        if cgroup.window().is_some() || made_under.can_miss_resize || context.mode.is_stopping {
            return None;
        }
        let entry = |(key, desired): (&Key, &Desired)| {
            // Kubelet resizes a pod without any hook.
            if matches!(resizer, Resizer::Kubelet) && key.file.is_in_requests() {
                return None;
            }
            let value = settled_value(cgroup, key, desired, context)?;
            let guarded = if asks_guard(key.file)? { value.limit()?.amount() } else { None };
            Some(RepairEntry {
                file: key.file,
                text: key.print(value, context.curve).into(),
                guarded,
            })
        };
        let entries: Box<[_]> = cgroup.desired().iter().filter_map(entry).collect();
        (!entries.is_empty()).then_some(Self { made_under, verified_at: context.now, entries })
    }

    /// Returns the repair of a foreign write, or `None` if the file has to be read first.
    pub fn repair(
        &self,
        (cgroup, resizer): (&CgroupState, Resizer<'_>),
        file: File,
        write: &ForeignWrite,
        context: PlanContext<'_>,
    ) -> Option<Repair> {
        let is_current = self.made_under == Circumstances::of(cgroup, resizer, context);
        // systemd resets some files whenever it rewrites a unit, which is not drift.
        let is_by_systemd = write.writer.as_ref().is_none_or(|writer| writer.pid == 1);
        if !is_current || write.time <= self.verified_at || is_by_systemd {
            return None;
        }
        let (entry, key) = (self.entries.iter().find(|entry| entry.file == file)?, Key::from(file));
        let (setting, winner) =
            (cgroup.setting(&key)?, cgroup.desired().get(&key)?.winner.as_ref()?);
        let found = meaning(&key, write.text.as_deref()?, context)?;
        if context.is_met(&key, &winner.value, &found)
            || is_over_budget(setting, context.now)
            || file == File::MemoryHigh && cgroup.lift.is_some()
        {
            return None;
        }
        let step = WriteStep::of_entry(key.clone(), &entry.text);
        let decision = Decision {
            target: Target::of_winner(key, winner),
            found: Some(found),
            mismatch: Mismatch::Drift,
            action: Action::Write,
            weight_after_idle: None,
        };
        Some(Repair { step, decision, guarded: entry.guarded })
    }
}

/// Returns whether a file is a limit on usage, or `None` if its repair depends on other files.
fn asks_guard(file: File) -> Option<bool> {
    match file {
        File::MemoryMax | File::MemoryHigh | File::SwapMax | File::SwapHigh | File::PidsMax => {
            Some(true)
        }
        File::CpuWeight | File::CpuMax | File::MemoryMin | File::MemoryLow | File::OomGroup => {
            Some(false)
        }
        _ => None,
    }
}

/// Returns a setting's desired value if that is verified, may be written, and has nothing under way.
fn settled_value<'a>(
    cgroup: &CgroupState,
    key: &Key,
    desired: &'a Desired,
    context: PlanContext<'_>,
) -> Option<&'a Value> {
    let (winner, setting) = (desired.winner.as_ref()?, cgroup.setting(key)?);
    let SettingState { known, status, found, retry, is_contested, cri_check, deadline, .. } =
        setting;
    let is_runtimes = winner.manager == Manager::Runtime;
    let purpose = if is_runtimes { Purpose::RuntimeValue } else { Purpose::Claim };
    let is_verified = status.state == State::Enforced
        && known.last_verified.as_ref() == Some(&winner.value)
        && context.is_met(key, &winner.value, found.as_ref()?);
    // A claim keeps the value to go back to, and the runtime's value has one until it is back.
    let is_at_rest = known.baseline.is_some() != is_runtimes
        && known.write_intent.is_none()
        && (retry.is_none() && cri_check.is_none() && deadline.is_none() && !is_contested);
    let is_whole = winner.value.bandwidth().is_none_or(|one| one.quota.and(one.period).is_some());
    let may_write = write_policy(context.mode, cgroup.is_paused(), purpose) == WritePolicy::Allowed;
    (is_verified && is_at_rest && is_whole && may_write && !desired.is_derived())
        .then_some(&winner.value)
}

/// Returns the value that a file has after a successful write of `text`. The kernel also reads
/// octal numbers and suffixes, and rounds, so only a value in the form that it prints counts.
fn meaning(key: &Key, text: &str, context: PlanContext<'_>) -> Option<Value> {
    let value = key.read(text).ok()?;
    let granule = key.file.granule(context.node.page_size).unwrap_or(1);
    let is_exact = match &value {
        Value::Limit(Limit::At(amount)) => amount % granule == 0 && *amount < LARGEST_PLAIN_AMOUNT,
        Value::Bandwidth(bandwidth) => bandwidth.period.is_some(),
        _ => true,
    };
    (is_exact && key.print(&value, context.curve) == text.trim()).then_some(value)
}

/// Returns the files whose foreign writes the kernel is to deny right now.
pub fn denied_files(cgroup: &CgroupState, mode: Mode) -> Vec<File> {
    if cgroup.denied_by().is_none() || cgroup.window().is_some() {
        return Vec::new();
    }
    let is_kept = |(_, desired): &(&Key, &Desired)| {
        let is_runtimes = desired.is_won_by(&Manager::Runtime);
        let purpose = if is_runtimes { Purpose::RuntimeValue } else { Purpose::Claim };
        desired.winner.is_some()
            && write_policy(mode, cgroup.is_paused(), purpose) == WritePolicy::Allowed
    };
    let mut files: Vec<_> =
        cgroup.desired().iter().filter(is_kept).map(|(key, _)| key.file).collect();
    files.dedup();
    files
}

#[cfg(test)]
mod tests {
    use cgwarden_model::setting::Node;

    use super::*;
    use crate::claims::NodeContext;

    #[test]
    fn only_bytes_that_the_kernel_would_print_again_have_a_meaning() {
        let node = NodeContext::example(Node::example_v2(), &[]);
        let context = node.plan_context(Curve::default(), Time::ZERO);
        for (file, text, has_meaning) in [
            (File::MemoryMax, "max\n", true),
            (File::MemoryMax, "8192", true),
            (File::MemoryMax, "8193", false),
            (File::MemoryMax, "64M", false),
            (File::MemoryMax, "9223372036854771712", false),
            (File::PidsMax, "010", false),
            (File::PidsMax, "0x10", false),
            (File::CpuMax, "7000 100000", true),
            (File::CpuMax, "7000", false),
        ] {
            assert_eq!(meaning(&file.into(), text, context).is_some(), has_meaning, "{text}");
        }
    }
}
