//! The stored form of a cgroup's state, which is the `unit` field of a pod's or container's record.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU64,
    sync::Arc,
};

use cgwarden_model::setting::{BySetting, Value};
use serde::{Deserialize, Serialize};

use super::{document::VersionRecord, value::SettingsRecord};
use crate::{
    clock::Time,
    ledger::{Approvals, CgroupState, KnownValues, Lift, StoredCgroup, Window, WindowKind},
};

#[derive(Serialize, Deserialize)]
pub struct CgroupRecord {
    window: Option<WindowRecord>,
    settled: SettingsRecord,
    #[serde(default, skip_serializing_if = "SettingsRecord::is_empty")]
    intended: SettingsRecord,
    baselines: SettingsRecord,
    #[serde(default, skip_serializing_if = "SettingsRecord::is_empty")]
    untouched: SettingsRecord,
    #[serde(default, skip_serializing_if = "SettingsRecord::is_empty")]
    standing: SettingsRecord,
    #[serde(default, skip_serializing_if = "SettingsRecord::is_empty")]
    weight_before_idle: SettingsRecord,
    #[serde(default, skip_serializing_if = "ApprovalsRecord::is_empty")]
    approvals: ApprovalsRecord,
    #[serde(default)]
    is_late: bool,
    #[serde(default)]
    is_untold: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    protected: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lift: Option<LiftRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LiftRecord {
    Due,
    Done,
}

#[derive(Serialize, Deserialize)]
struct WindowRecord {
    kind: WindowKindRecord,
    opened: Time,
    until: Time,
    #[serde(default)]
    is_made: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum WindowKindRecord {
    Start,
    Update,
    Blind,
}

#[derive(Default, Serialize, Deserialize)]
struct ApprovalsRecord {
    versions: Vec<VersionRecord>,
    #[serde(default)]
    awaited: BTreeMap<Arc<str>, BTreeSet<String>>,
}

impl ApprovalsRecord {
    fn is_empty(&self) -> bool {
        self.versions.is_empty() && self.awaited.is_empty()
    }
}

impl From<&CgroupState> for CgroupRecord {
    fn from(cgroup: &CgroupState) -> Self {
        let column = |field: fn(&KnownValues) -> Option<&Value>| {
            let values = cgroup.settings().filter_map(|(key, setting)| {
                field(&setting.known).map(|value| (key.clone(), value.into()))
            });
            SettingsRecord(values.collect())
        };
        let Approvals { versions, awaited, dormant: _ } = &*cgroup.approvals;
        Self {
            window: cgroup.window().map(Into::into),
            settled: column(|known| known.last_verified.as_ref()),
            intended: column(|known| known.write_intent.as_deref()),
            baselines: column(|known| known.baseline.as_ref()),
            untouched: column(|known| known.untouched.as_deref()),
            standing: column(|known| known.tolerated.as_deref()),
            weight_before_idle: column(|known| known.weight_before_idle.as_deref()),
            approvals: ApprovalsRecord {
                versions: versions.iter().cloned().map(VersionRecord).collect(),
                awaited: awaited.clone(),
            },
            is_late: *cgroup.was_found_running,
            is_untold: *cgroup.systemd_pending,
            protected: NonZeroU64::new(cgroup.protected()),
            lift: cgroup.lift.map(|lift| match lift {
                Lift::Due => LiftRecord::Due,
                Lift::Done => LiftRecord::Done,
            }),
        }
    }
}

impl From<CgroupRecord> for CgroupState {
    fn from(record: CgroupRecord) -> Self {
        let mut all = BySetting::<KnownValues>::new();
        let mut column = |values: SettingsRecord, set: fn(&mut KnownValues, Value)| {
            for (key, value) in values.0 {
                set(all.entry(key).or_default(), value.into());
            }
        };
        column(record.settled, |known, value| known.last_verified = Some(value));
        column(record.intended, |known, value| known.write_intent = Some(value.into()));
        column(record.baselines, |known, value| known.baseline = Some(value));
        column(record.untouched, |known, value| known.untouched = Some(value.into()));
        column(record.standing, |known, value| known.tolerated = Some(value.into()));
        column(record.weight_before_idle, |known, value| {
            known.weight_before_idle = Some(value.into())
        });
        let ApprovalsRecord { versions, awaited } = record.approvals;
        let versions = versions.into_iter().map(|version| version.0).collect();
        Self::from(StoredCgroup {
            window: record.window.map(Into::into),
            known: all,
            protected: record.protected.map_or(0, NonZeroU64::get),
            lift: record.lift.map(|lift| match lift {
                LiftRecord::Due => Lift::Due,
                LiftRecord::Done => Lift::Done,
            }),
            approvals: Approvals { versions, awaited, dormant: Vec::new() },
            was_found_running: record.is_late,
            systemd_pending: record.is_untold,
        })
    }
}

impl From<Window> for WindowRecord {
    fn from(Window { kind, opened, until, is_configured }: Window) -> Self {
        let kind = match kind {
            WindowKind::Start => WindowKindRecord::Start,
            WindowKind::Update => WindowKindRecord::Update,
            WindowKind::Blind => WindowKindRecord::Blind,
        };
        Self { kind, opened, until, is_made: is_configured }
    }
}

impl From<WindowRecord> for Window {
    fn from(WindowRecord { kind, opened, until, is_made }: WindowRecord) -> Self {
        let kind = match kind {
            WindowKindRecord::Start => WindowKind::Start,
            WindowKindRecord::Update => WindowKind::Update,
            WindowKindRecord::Blind => WindowKind::Blind,
        };
        Self { kind, opened, until, is_configured: is_made }
    }
}
