//! Turns desired and observed values into ordered writes, a reply to the runtime, or a reason for
//! doing nothing. This module does no I/O.
//!
//! One reconcile of a cgroup calls [`targets`], reads the files into an [`Observed`], calls
//! [`decide`], [`order`] and [`prepare`], makes the writes, and calls [`record`]. The repair of a
//! verified value can skip all that comes before the write, with its [`RepairEntries`].

mod case;
mod context;
mod decide;
mod decision;
mod effect;
mod fit;
mod guard;
mod intent;
mod missed_resize;
mod mode;
mod note;
mod observed;
mod order;
mod record;
mod repair;
mod reply;
pub mod stall;
mod target;
#[cfg(test)]
mod tests;

pub use self::{
    context::{Connections, PlanContext},
    decide::{decide, next_slowed_repair},
    decision::{Action, Decision, Resizer},
    effect::{depends_on_ancestors, effective, expected_status},
    guard::{is_bounded_by_parent, waits_for_pods_cpuset},
    intent::prepare,
    mode::{Mode, Pause, Purpose, WritePolicy, write_policy},
    note::Note,
    observed::{Observed, Usage},
    order::{Reclaim, WriteStep, order, postpone_blocking, undo_systemd_rewrite},
    record::{Outcome, record},
    repair::{Repair, RepairEntries, denied_files},
    reply::{Reply, ReplyInput, reply, reply_needs},
    target::{Target, starves_start, targets},
};
