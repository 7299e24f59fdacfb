//! From what happened to a setting to an event.

use cgwarden_model::{
    event::{Detail, SettingReport},
    setting::{Curve, Key, State},
};

use crate::{
    ledger::Time,
    plan::{DriftAction, Note},
};

pub fn describe(key: &Key, note: Note, curve: Curve, now: Time) -> Option<Detail> {
    let file = key.file.to_string();
    let print = |value| key.print(&value, curve);
    Some(match note {
        Note::Drift { wanted, found, action, reason, sighting } => Detail::Drift {
            file,
            wanted: print(wanted.or(&found)),
            found: print(found),
            action: action.name(),
            reason,
            repair_time: sighting
                .as_ref()
                .filter(|_| action == DriftAction::Repaired)
                .map(|seen| now.saturating_sub(seen.time)),
            writer: sighting.and_then(|sighting| sighting.writer),
        },
        Note::Change { from, to, manager, adopted, cause } => Detail::Change {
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
        Note::Became { status, wanted, found, manager, sighting } => {
            let setting = SettingReport {
                file,
                wanted: wanted.map(print),
                found: found.map(print),
                manager: manager.map(|manager| manager.to_string()),
                state: status.state.name(),
                reason: status.reason,
                writer: sighting.and_then(|sighting| sighting.writer),
            };
            match status.state {
                State::Enforced => Detail::Enforced(setting),
                State::Audit => Detail::Audit(setting),
                State::Contested => Detail::Contested(setting),
                _ => Detail::Unenforced(setting),
            }
        }
        Note::Reapplied | Note::Ask | Note::Curve { .. } | Note::Unsaved => return None,
    })
}
