//! A row of the `containers` table.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU64,
    sync::Arc,
};

use cgwarden_model::{
    identity::{ContainerId, PodUid},
    setting::{Key, Settings},
};
use serde::{Deserialize, Serialize};

use super::{
    cgroup::CgroupRecord,
    value::{ManagerRecord, SettingsRecord, SizeRecord, ValueRecord, convert},
};
use crate::{
    clock::Time,
    ledger::{ActiveBoost, Container, Immutable, OomCount, RuntimeValues, Unconfirmed},
};

#[derive(Serialize, Deserialize)]
pub struct ContainerRecord {
    id: ContainerId,
    pod: PodUid,
    name: String,
    runtime: RuntimeRecord,
    seen: bool,
    give_up: Time,
    stopping: bool,
    oom: OomRecord,
    #[serde(default)]
    since: Time,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    frozen: Vec<ImmutableRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boost: Option<BoostRecord>,
    unit: CgroupRecord,
}

#[derive(Serialize, Deserialize)]
struct BoostRecord {
    policy: Arc<str>,
    started: Time,
    deadline: Time,
    size: SizeRecord,
}

#[derive(Serialize, Deserialize)]
struct OomRecord {
    reported: u64,
    doubles: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    groups: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize)]
struct ImmutableRecord {
    file: Key,
    policy: Arc<str>,
    claims: Vec<(Key, ManagerRecord, ValueRecord)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    overrides: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RuntimeRecord {
    claims: SettingsRecord,
    refusals: BTreeMap<String, String>,
    carried: SettingsRecord,
    carried_swap_total: i64,
    oom_score_adj: Option<i64>,
    #[serde(skip_serializing_if = "SettingsRecord::is_empty")]
    superseded: SettingsRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    doubt: Option<UnconfirmedRecord>,
    bypasses_proxy: bool,
    has_additions: bool,
}

#[derive(Serialize, Deserialize)]
struct UnconfirmedRecord {
    keys: BTreeSet<Key>,
    created: Option<SettingsRecord>,
}

impl From<&Container> for ContainerRecord {
    fn from(container: &Container) -> Self {
        // Every field is named, so that a new one does not compile until it is stored or left out here.
        let Container {
            id,
            pod,
            name,
            runtime,
            has_had_dir,
            dir_deadline,
            is_stopping,
            oom: OomCount { reported, runs, groups, unstored, surplus: _ },
            changed_at,
            immutable,
            boost,
            cgroup,
            last_hook: _,
            is_updated_by_proxy: _,
            last_shown: _,
            named_subgroup: _,
        } = container;
        Self {
            id: id.clone(),
            pod: pod.clone(),
            name: name.clone(),
            runtime: runtime.into(),
            seen: *has_had_dir,
            give_up: *dir_deadline,
            stopping: *is_stopping,
            oom: OomRecord {
                reported: reported.saturating_sub(*unstored),
                doubles: runs.saturating_sub(*unstored),
                groups: NonZeroU64::new(groups.saturating_sub(*unstored)),
            },
            since: *changed_at,
            frozen: convert(immutable),
            boost: boost.as_deref().cloned().map(
                |ActiveBoost { policy, started, deadline, size }| BoostRecord {
                    policy,
                    started,
                    deadline,
                    size: size.into(),
                },
            ),
            unit: cgroup.into(),
        }
    }
}

impl From<ContainerRecord> for Container {
    fn from(record: ContainerRecord) -> Self {
        let OomRecord { reported, doubles: runs, groups } = record.oom;
        let groups = groups.map_or(0, NonZeroU64::get);
        Self {
            id: record.id,
            pod: record.pod,
            name: record.name,
            runtime: record.runtime.into(),
            has_had_dir: record.seen,
            dir_deadline: record.give_up,
            is_stopping: record.stopping,
            oom: OomCount { reported, runs, groups, unstored: 0, surplus: None },
            changed_at: record.since,
            immutable: convert(record.frozen),
            boost: record.boost.map(|BoostRecord { policy, started, deadline, size }| {
                Box::new(ActiveBoost { policy, started, deadline, size: size.into() })
            }),
            cgroup: record.unit.into(),
            last_hook: Time::ZERO,
            is_updated_by_proxy: false,
            last_shown: Settings::new(),
            named_subgroup: None,
        }
    }
}

impl From<&Immutable> for ImmutableRecord {
    fn from(immutable: &Immutable) -> Self {
        let Immutable { file, policy, claims, overrides } = immutable.clone();
        let claims = claims.into_iter().map(|(key, by, value)| (key, by.into(), (&value).into()));
        Self { file, policy, claims: claims.collect(), overrides }
    }
}

impl From<ImmutableRecord> for Immutable {
    fn from(ImmutableRecord { file, policy, claims, overrides }: ImmutableRecord) -> Self {
        let claims = claims.into_iter().map(|(key, by, value)| (key, by.into(), value.into()));
        Self { file, policy, claims: claims.collect(), overrides }
    }
}

impl From<&RuntimeValues> for RuntimeRecord {
    fn from(runtime: &RuntimeValues) -> Self {
        let RuntimeValues {
            requested,
            refusals,
            replied,
            replied_swap_total,
            oom_score_adj,
            previously_replied,
            unconfirmed,
            bypasses_proxy,
            has_additions,
        } = runtime;
        Self {
            claims: requested.into(),
            refusals: refusals.clone(),
            carried: replied.into(),
            carried_swap_total: *replied_swap_total,
            oom_score_adj: *oom_score_adj,
            superseded: previously_replied.into(),
            doubt: unconfirmed.as_ref().map(|Unconfirmed { keys, created }| UnconfirmedRecord {
                keys: keys.clone(),
                created: created.as_ref().map(Into::into),
            }),
            bypasses_proxy: *bypasses_proxy,
            has_additions: *has_additions,
        }
    }
}

impl From<RuntimeRecord> for RuntimeValues {
    fn from(record: RuntimeRecord) -> Self {
        Self {
            requested: record.claims.into(),
            refusals: record.refusals,
            replied: record.carried.into(),
            replied_swap_total: record.carried_swap_total,
            oom_score_adj: record.oom_score_adj,
            previously_replied: record.superseded.into(),
            unconfirmed: record.doubt.map(|UnconfirmedRecord { keys, created }| Unconfirmed {
                keys,
                created: created.map(Into::into),
            }),
            bypasses_proxy: record.bypasses_proxy,
            has_additions: record.has_additions,
        }
    }
}
