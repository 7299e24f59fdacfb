//! Carries out planned writes. It is the only caller of `Tree::write`, which makes the system call.
//!
//! A write needs a [`ManagedDir`], which only discovery can make, and a [`WriteStep`], which only
//! the planner can make.

use cgwarden_model::setting::{BySetting, File, Node, Quantity, Reading, State, Status, Value};

use crate::{
    cgroup::{ManagedDir, Tree},
    plan::{Action, Decision, Outcome, Reclaim, WriteStep},
};

/// Makes every write, whether or not the earlier ones worked. Returns the kernel's first refusal
/// for each setting. It calls `before_blocking` before a write that can take long.
pub fn write(
    tree: &Tree,
    dirs: &[ManagedDir],
    steps: &[WriteStep],
    mut before_blocking: impl FnMut(),
) -> BySetting<Status> {
    let mut refusals = BySetting::new();
    for WriteStep { key, dir, text, fallback, may_block, reclaim, .. } in steps {
        if *may_block {
            before_blocking();
        }
        if let Some(Err(status)) = reclaim.as_ref().map(|goal| make_room(tree, &dirs[*dir], goal)) {
            refusals.entry(key.clone()).or_insert(status);
            continue;
        }
        let write = |text| tree.write(&dirs[*dir], key.file, text);
        let result = write(text).or_else(|refused| fallback.as_deref().map_or(Err(refused), write));
        if let Err(refused) = result {
            refusals.entry(key.clone()).or_insert(State::Refused.because(refused.to_string()));
        }
    }
    refusals
}

/// Reclaims memory until the usage fits below a new limit, or says why it does not.
fn make_room(
    tree: &Tree,
    dir: &ManagedDir,
    Reclaim { limit, through_high }: &Reclaim,
) -> Result<(), Status> {
    const TRIES: usize = 3;
    // The workload goes on filling its cache, so a little more is reclaimed than must be.
    let goal = limit - limit / 32;
    let usage = || tree.usage(dir, File::MemoryMax).filter(|usage| usage > limit);
    for _ in 0..TRIES {
        let Some(usage) = usage() else { return Ok(()) };
        match through_high.as_ref().and_then(Value::limit) {
            // If either write fails, the usage shows it, or the next reconcile of `memory.high`.
            Some(before) => {
                let _ = tree.write(dir, File::MemoryHigh, &goal.to_string());
                let _ = tree.write(dir, File::MemoryHigh, &before.to_string());
            }
            None => tree.reclaim(dir, usage - goal),
        }
    }
    let Some(usage) = usage() else { return Ok(()) };
    let [limit, usage] = [*limit, usage].map(Quantity::show_bytes);
    Err(State::Deferred.because(format!("{limit} is below the {usage} that is left after reclaim")))
}

/// Returns the outcome for each setting that was written: its refusal, or the value that it has now.
pub fn read_back(
    tree: &Tree,
    dirs: &[ManagedDir],
    decisions: &[Decision],
    refusals: BySetting<Status>,
    node: &Node,
) -> BySetting<Outcome> {
    let mut outcomes: BySetting<Outcome> =
        refusals.into_iter().map(|(key, why)| (key, Err(why))).collect();
    for Decision { target, action, .. } in decisions {
        let (key, Action::Write, Some(desired)) = (&target.key, action, &target.value) else {
            continue;
        };
        outcomes.entry(key.clone()).or_insert_with(|| {
            let readings: Vec<_> = dirs.iter().map(|dir| tree.read(dir, key)).collect();
            // With crun's child there are two values, and one that is wrong counts first.
            let values = readings.iter().filter_map(Reading::value);
            let worst = values.min_by_key(|found| key.file.is_met(desired, found, node.page_size));
            worst
                .cloned()
                .ok_or_else(|| State::Refused.because(format!("{} cannot be read back", key.file)))
        });
    }
    outcomes
}
