//! From what is wanted and what is found to ordered writes, a reply, or a reason. No I/O.
//!
//! One verification of a cgroup goes [`targets`], a [`Survey`] of its files, [`judge`], [`order`],
//! the writes, and [`record`].

mod effect;
mod guard;
mod judge;
mod order;
mod record;
mod reply;
mod target;
#[cfg(test)]
mod tests;

pub use self::{
    effect::{depends_on_ancestors, effective, prospect},
    guard::is_bounded_by_parent,
    judge::{Action, Decision, judge},
    order::{Step, order},
    record::{DriftAction, Note, Outcome, record},
    reply::{Reply, reply, reply_needs},
    target::{Target, targets},
};
use cgwarden_model::setting::{BySetting, Curve, File, Key, Reading, Value};

use crate::ledger::{Time, Unit, WindowKind, World};

/// What was read of one cgroup.
#[derive(Debug, Default)]
pub struct Survey {
    /// Its directory, and then crun's child of that if there is one.
    pub levels: Vec<BySetting<Reading>>,
    /// What is in use, for the limits that are about to be lowered.
    pub usage: BySetting<Usage>,
    /// The parent's files, where they bound what the kernel takes.
    pub parent: BySetting<Reading>,
    /// Each ancestor's directory and value, the nearest first. Left out of a plain repair.
    pub ancestors: BySetting<Vec<(String, Value)>>,
}

/// How much of a limited resource is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    /// The total less the page cache that is cheap to drop.
    pub working_set: u64,
}

impl Survey {
    /// The value in the cgroup's own directory.
    fn found(&self, key: &Key) -> Option<&Value> {
        self.levels.first()?.get(key)?.value()
    }

    fn found_at(&self, level: usize, file: File) -> Option<&Value> {
        self.levels.get(level)?.get(&file.into())?.value()
    }

    /// The levels whose value is not `wanted`, with what they hold. One that lacks the file has none.
    pub fn differing<'a>(
        &'a self,
        key: &'a Key,
        wanted: &'a Value,
        page_size: u64,
    ) -> impl Iterator<Item = (usize, &'a Value)> {
        let values = self
            .levels
            .iter()
            .enumerate()
            .filter_map(|(level, files)| Some((level, files.get(key)?.value()?)));
        values.filter(move |(_, found)| !key.file.is_met(wanted, found, page_size))
    }
}

/// The circumstances of one verification.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub world: &'a World,
    pub curve: Curve,
    pub now: Time,
    /// Whether the window's time was up before anything was read.
    pub closing: bool,
}

impl Pass<'_> {
    /// The kind of window that stays open after this verification.
    fn open_window(self, unit: &Unit) -> Option<WindowKind> {
        unit.window.filter(|_| !self.closing).map(|window| window.kind)
    }

    fn is_met(self, key: &Key, wanted: &Value, found: &Value) -> bool {
        key.file.is_met(wanted, found, self.world.node.page_size)
    }
}
