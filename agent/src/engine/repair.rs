//! Repairs foreign writes from ready-made entries: the write comes first, and the bookkeeping after.

use std::sync::Arc;

use cgwarden_model::{
    event::Trigger,
    identity::ManagedId,
    setting::{BySetting, Node},
};

use super::{
    denial,
    handle::Engine,
    reconcile::{self, Runner},
    state::{Repaired, State, Work},
    write,
};
use crate::{
    cgroup::ManagedDir,
    clock::Time,
    plan::{Decision, Repair},
};

/// The repairs for all foreign writes of one piece of work, in their order.
pub struct Ready {
    generation: u64,
    dir: ManagedDir,
    node: Arc<Node>,
    repairs: Vec<Repair>,
}

/// Returns `None` unless the work is nothing but foreign writes that all have an entry.
pub fn look_up(state: &State, id: &ManagedId, work: &Work, now: Time) -> Option<Ready> {
    // With crun's child there are two files, and either may have been written.
    let (true, [dir]) = (work.is_only_foreign_writes(), state.locations.dirs(id)) else {
        return None;
    };
    let (entries, managed) = (state.repair_entries.get(id)?, state.ledger.get(id)?);
    let (cgroup, context) =
        (managed.cgroup(), state.context.plan_context(state.ledger.curve(), now));
    let repair =
        |(file, write): &(_, _)| entries.repair((cgroup, managed.into()), *file, write, context);
    Some(Ready {
        repairs: work.foreign_writes.iter().map(repair).collect::<Option<_>>()?,
        generation: cgroup.generation(),
        dir: dir.clone(),
        node: Arc::clone(state.context.node()),
    })
}

/// Writes, reads back and records. A write that the guard or the kernel does not accept at once is
/// left to a reconcile.
pub fn repair(engine: &Engine, id: &ManagedId, work: Work, ready: Ready, runner: &mut impl Runner) {
    let Ready { generation, dir, node, repairs } = ready;
    let dirs = std::slice::from_ref(&dir);
    let tree = match repairs.len() {
        1 => engine.tree().caching_for_one_write(&dir),
        _ => engine.tree().caching_for_writes(&dir),
    };
    runner.between_steps();
    let (mut decisions, mut writes, mut left) = (Vec::<Decision>::new(), Vec::new(), Vec::new());
    for (repair, (file, write)) in repairs.into_iter().zip(work.foreign_writes) {
        if repair.is_safe(|| tree.usage(&dir, file))
            && write::write(&tree, dirs, std::slice::from_ref(&repair.step), || {}).is_empty()
        {
            decisions.push(repair.decision);
            writes.push(write);
        } else {
            left.push((file, write));
        }
    }
    runner.between_steps();
    for Decision { target, .. } in &decisions {
        tracing::trace!(file = %target.key, "wrote a repair entry");
    }
    let mut outcomes = write::read_back(&tree, dirs, &decisions, BySetting::new(), &node);
    drop(tree);
    // A file that has just been written can only be unreadable because its cgroup is gone.
    let is_gone = outcomes.values().any(Result::is_err);
    outcomes.retain(|_, outcome| outcome.is_ok());

    runner.between_steps();
    let has_denial_changes = engine.update(|state, now| {
        let repaired = Repaired { generation, decisions, writes, outcomes, time: now };
        if left.is_empty() && !is_gone && !state.schedule.is_backed_up() {
            let progress = reconcile::record_repairs(state, id, repaired);
            return reconcile::finish(state, id, &mut Work::default(), progress, now);
        }
        state.schedule.postpone(id, now).repaired = Some(Box::new(repaired));
        for (file, write) in left {
            state.schedule.enqueue(id).add_earlier_foreign_write(file, write);
        }
        if is_gone {
            state.schedule.enqueue(id).locate(Trigger::Kernel);
        }
        state.schedule.finish(id, now);
        false
    });
    if has_denial_changes {
        denial::update_files(engine);
    }
}
