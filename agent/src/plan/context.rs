//! The circumstances in which a plan is made.

use cgwarden_model::setting::{Curve, File, Key, Node, Status, Value};

use super::mode::Mode;
use crate::{
    clock::Time,
    ledger::{CgroupState, WindowKind},
};

/// The circumstances of one reconcile.
#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub node: &'a Node,
    pub mode: Mode,
    pub connections: Connections,
    pub curve: Curve,
    pub now: Time,
    /// Whether the window's time was up before any file was read, so that this reconcile is its last.
    pub closes_window: bool,
    /// The files that an ancestor is about to change or has set aside, each with the status that a
    /// value which depends on it has meanwhile.
    pub unsettled_above: &'a [(File, Status)],
}

/// The peers that the agent can hear from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Connections {
    /// Whether the NRI plugin is connected.
    pub nri: bool,
    /// Whether the runtime's NRI is older than 0.7, and so takes no OOM score from a plugin.
    pub nri_ignores_oom_score: bool,
    /// Whether the node has a system bus, on which systemd is told of changes.
    pub systemd: bool,
    /// Whether there is a CRI socket to query.
    pub cri: bool,
    /// Whether the runtime is CRI-O, which forgets every update when it restarts.
    pub is_cri_o: bool,
    /// Whether the agent uses the Kubernetes API, and so can expect Pod objects.
    pub kubernetes: bool,
}

impl PlanContext<'_> {
    /// Returns the kind of the window that stays open after this reconcile.
    pub(super) fn open_window(self, cgroup: &CgroupState) -> Option<WindowKind> {
        if self.closes_window { None } else { Some(cgroup.window()?.kind) }
    }

    /// Whether `found` means the same as `desired`, allowing for the kernel's rounding.
    pub(super) fn is_met(self, key: &Key, desired: &Value, found: &Value) -> bool {
        key.file.is_met(desired, found, self.node.page_size)
    }
}
