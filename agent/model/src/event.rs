//! What the history holds. The JSON form is a public contract.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Serialize, Serializer};

use crate::{
    identity::{Name, Process, Writer},
    setting::State,
};

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    #[serde(flatten)]
    pub detail: Detail,
    #[serde(flatten)]
    pub name: Name,
}

/// Values are written as the kernel takes them.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Detail {
    /// Someone else changed a setting.
    Drift {
        file: String,
        wanted: String,
        found: String,
        action: &'static str,
        reason: Option<String>,
        writer: Option<Writer>,
        /// From the foreign write to the read-back of ours.
        #[serde(skip)]
        repair_time: Option<Duration>,
    },
    /// A setting has a new, legitimate value.
    Change {
        file: String,
        from: Option<String>,
        to: String,
        manager: Option<String>,
        /// `applied`, `adopted` or `restored`.
        action: &'static str,
        cause: Option<Arc<str>>,
    },
    /// An operator's claim or pause began or ended.
    Operator {
        action: &'static str,
        manager: Option<Arc<str>>,
        file: Option<String>,
        value: Option<String>,
        /// In seconds.
        ttl: Option<u64>,
        reason: Option<String>,
    },
    Oom {
        /// Can be above the length of `victims`, if kills are only known from a counter.
        count: u64,
        victims: Vec<Process>,
        limit: LimitHit,
        limits: BTreeMap<String, String>,
        pod_limits: BTreeMap<String, String>,
        /// Whether the container ended with it.
        fatal: bool,
    },
    Contested(SettingReport),
    Audit(SettingReport),
    Unenforced(SettingReport),
    Enforced(SettingReport),
    /// A pod or container has ended and is forgotten.
    Collected {
        trigger: Trigger,
    },
    /// An empty cgroup that the runtime left behind was removed.
    Leftover {
        cgroup: String,
    },
    /// A policy was loaded, changed or removed.
    Policy {
        policy: String,
        action: &'static str,
    },
    /// A pod's gated change has moved on, or waits.
    Rollout {
        policy: Option<Arc<str>>,
        action: &'static str,
        rule: Option<String>,
        reason: Option<String>,
    },
    /// Bad input, or trouble with the agent itself.
    Warning {
        message: String,
    },
}

/// A setting that has entered a state.
#[derive(Clone, Debug, Serialize)]
pub struct SettingReport {
    pub file: String,
    pub wanted: Option<String>,
    pub found: Option<String>,
    pub manager: Option<String>,
    pub state: &'static str,
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<Writer>,
}

/// Whose limit made the OOM killer run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitHit {
    Container,
    Pod,
    /// A QoS tier, or the cgroup of all pods.
    Ancestor,
    Node,
    /// The kill is only known from a counter, which does not say.
    Unknown,
}

impl LimitHit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Pod => "pod",
            Self::Ancestor => "ancestor",
            Self::Node => "node",
            Self::Unknown => "unknown",
        }
    }
}

/// What showed that a pod or container has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Hook,
    Kernel,
    Sweep,
}

impl Trigger {
    pub const ALL: [Self; 3] = [Self::Hook, Self::Kernel, Self::Sweep];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hook => "hook",
            Self::Kernel => "kernel",
            Self::Sweep => "sweep",
        }
    }
}

impl Detail {
    pub const TYPES: &[&str] = &[
        "drift",
        "change",
        "operator",
        "oom",
        "contested",
        "audit",
        "unenforced",
        "enforced",
        "collected",
        "leftover",
        "policy",
        "rollout",
        "warning",
    ];
}

impl Event {
    pub fn new(name: Name, detail: Detail) -> Self {
        Self { time: SystemTime::now(), detail, name }
    }

    pub fn concerns_owner(&self) -> bool {
        match &self.detail {
            Detail::Unenforced(setting) => setting.state != State::Gated.name(),
            other => matches!(other, Detail::Oom { .. } | Detail::Contested(_)),
        }
    }
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}
