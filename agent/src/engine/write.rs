//! Carries out planned writes. It is the only caller of `Tree::write`, which makes the system call.
//!
//! A write needs a [`ManagedDir`], which only discovery can make, and a [`WriteStep`], which only
//! the planner can make.

use cgwarden_model::setting::{BySetting, Node, Reading};

use crate::{
    cgroup::{ManagedDir, Tree},
    plan::{Action, Decision, Outcome, WriteStep},
};

/// Makes every write, whether or not the earlier ones worked. Returns the kernel's first refusal
/// for each setting. It calls `before_blocking` before a write that can take long.
pub fn write(
    tree: &Tree,
    dirs: &[ManagedDir],
    steps: &[WriteStep],
    mut before_blocking: impl FnMut(),
) -> BySetting<String> {
    let mut refusals = BySetting::new();
    for WriteStep { key, dir, text, fallback, may_block, .. } in steps {
        if *may_block {
            before_blocking();
        }
        let write = |text| tree.write(&dirs[*dir], key.file, text);
        let result = write(text).or_else(|refused| fallback.as_deref().map_or(Err(refused), write));
        if let Err(refused) = result {
            refusals.entry(key.clone()).or_insert(refused.to_string());
        }
    }
    refusals
}

/// Returns the outcome for each setting that was written: its refusal, or the value that it has now.
pub fn read_back(
    tree: &Tree,
    dirs: &[ManagedDir],
    decisions: &[Decision],
    refusals: BySetting<String>,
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
            worst.cloned().ok_or_else(|| format!("{} cannot be read back", key.file))
        });
    }
    outcomes
}
