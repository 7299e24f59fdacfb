//! What a reconcile finds out about a setting, and the event that reports it.

use std::sync::Arc;

use cgwarden_model::{
    event::{Detail, SettingReport},
    policy::Manager,
    setting::{Curve, Key, State, Status, Value},
};

use crate::{clock::Time, ledger::ForeignWrite};

/// Something that happened to one setting in a reconcile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// Another process overwrote a value that was in force.
    Drift {
        desired: Value,
        found: Value,
        action: DriftAction,
        reason: Option<String>,
        foreign_write: Option<ForeignWrite>,
    },
    /// A new desired value came into force.
    Change {
        from: Option<Value>,
        to: Value,
        manager: Option<Manager>,
        adopted: bool,
        cause: Option<Arc<str>>,
    },
    /// The value was put back in a window, which is not drift.
    Reapplied,
    /// The setting has entered a new state.
    Became {
        status: Status,
        desired: Option<Value>,
        found: Option<Value>,
        manager: Option<Manager>,
        foreign_write: Option<ForeignWrite>,
    },
    /// The weight shows that the runtime uses this curve. That is not certain if the weight is
    /// also systemd's default.
    Curve { curve: Curve, is_certain: bool },
    /// CRI is to be asked for the container's values.
    AskCri,
}

/// What the agent did about drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriftAction {
    Repaired,
    Deferred,
    Refused,
    Reported,
}

impl DriftAction {
    fn name(self) -> &'static str {
        match self {
            Self::Repaired => "repaired",
            Self::Deferred => "deferred",
            Self::Refused => "refused",
            Self::Reported => "reported",
        }
    }
}

impl Note {
    /// Returns the event for the history, if this kind of note has one.
    pub fn into_event(self, key: &Key, curve: Curve, now: Time) -> Option<Detail> {
        let file = key.file.to_string();
        let print = |value| key.print(&value, curve);
        Some(match self {
            Self::Drift { desired, found, action, reason, foreign_write } => Detail::Drift {
                file,
                wanted: print(desired.or(&found)),
                found: print(found),
                action: action.name(),
                reason,
                count: 1,
                repair_time: match (&foreign_write, action) {
                    (Some(write), DriftAction::Repaired) => Some(now.saturating_sub(write.time)),
                    _ => None,
                },
                writer: foreign_write.and_then(|write| write.writer),
            },
            Self::Change { from, to, manager, adopted, cause } => Detail::Change {
                file,
                cause,
                from: from.map(print),
                to: print(to),
                action: match (&manager, adopted) {
                    (None, _) => "restored",
                    (_, true) => "adopted",
                    (_, false) => "applied",
                },
                manager: manager.map(|manager| manager.to_string()),
            },
            Self::Became { status, desired, found, manager, foreign_write } => {
                let report = SettingReport {
                    file,
                    wanted: desired.map(print),
                    found: found.map(print),
                    manager: manager.map(|manager| manager.to_string()),
                    state: status.state.name(),
                    reason: status.reason,
                    writer: foreign_write.and_then(|write| write.writer),
                };
                match status.state {
                    State::Enforced => Detail::Enforced(report),
                    State::Audit => Detail::Audit(report),
                    State::Contested => Detail::Contested(report),
                    _ => Detail::Unenforced(report),
                }
            }
            Self::Reapplied | Self::AskCri | Self::Curve { .. } => return None,
        })
    }
}
