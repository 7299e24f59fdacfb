//! The pods and containers of this node, and the state of each cgroup and setting.
//!
//! This module does no I/O, and is given the time. Every way to change a record also marks it as
//! unsaved, so a caller cannot forget to have it stored.

mod boost;
mod cgroup;
mod container;
mod desired;
mod event;
mod immutable;
mod kill;
mod leftovers;
mod managed;
mod needs;
mod oom;
mod operator;
mod overrides;
mod persisted;
mod pod;
mod protected;
mod records;
mod rollout;
mod runtime;
mod setting;
mod tier;
mod window;

pub use self::{
    boost::{ActiveBoost, BoostBudget},
    cgroup::{CgroupState, Lift, StoredCgroup},
    container::{Container, DEFAULT_SUBGROUP},
    desired::{Desired, DesiredSettings, Unmet, Winner},
    event::{ContainerInfo, PodInfo, PodObject, ReadyContainer, RuntimeEvent, Stage, Via},
    immutable::Immutable,
    kill::{Kill, OomScope},
    leftovers::Leftover,
    managed::{InPod, Managed},
    needs::{Need, Needs},
    oom::{GroupKills, OomCount, OomCounter},
    operator::{OperatorClaim, OperatorClaims, Owner, Size, amount_of, value_of},
    overrides::{Override, OverrideEnd, Overrides, TimeUsed},
    pod::{Creation, Pod, Sandbox},
    records::Ledger,
    rollout::{Approvals, Transition},
    runtime::{RuntimeValues, Unconfirmed},
    setting::{ForeignWrite, KnownValues, PendingCriCheck, Retry, SettingState},
    tier::Tier,
    window::{START_WINDOW, Window, WindowChange, WindowKind},
};
