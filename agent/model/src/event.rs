//! The events in the history. Their JSON form is a public contract.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, Serializer};

use crate::{
    identity::{Name, Process, Writer},
    setting::State,
};

/// A queue drops and counts the events beyond this many. Protected events have as much room again.
pub const MAX_WAITING_EVENTS: usize = 16_384;

/// Something that happened to a pod, a container or the agent.
#[derive(Clone, Debug, Serialize)]
pub struct Event {
    /// When the event happened.
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    /// The event's type, and the fields of that type.
    #[serde(flatten)]
    pub detail: Detail,
    /// The pod or container that the event is about. It is empty for the node or the agent.
    #[serde(flatten)]
    pub name: Name,
}

/// The type of an event, with its fields. Values are in the form that the kernel accepts.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Detail {
    /// Another process changed a setting.
    Drift {
        /// The name of the cgroup file.
        file: String,
        /// The desired value.
        wanted: String,
        /// The value that the agent found in the file.
        found: String,
        /// What the agent did: `repaired`, `deferred`, `refused` or `reported`. With `denied`, the
        /// kernel has kept the write from happening, so `found` is the desired value.
        action: &'static str,
        /// Why the drift was not repaired, if it was not.
        reason: Option<String>,
        /// The process that wrote the value, if the agent observed the write.
        writer: Option<Writer>,
        /// How many repeats this event stands for. Its other fields are those of the last one.
        #[serde(skip_serializing_if = "is_one")]
        count: u64,
        /// The time from the foreign write until the agent read back its own repair.
        #[serde(skip)]
        repair_time: Option<Duration>,
    },
    /// A setting has a new desired value. This is not drift.
    Change {
        /// The name of the cgroup file.
        file: String,
        /// The previous value, if it is known.
        from: Option<String>,
        /// The new value.
        to: String,
        /// The manager whose claim gives the new value. It is `None` if the original value was
        /// restored.
        manager: Option<String>,
        /// What the agent did: `applied`, `adopted` or `restored`.
        action: &'static str,
        /// What triggered the change, such as an edit to a policy.
        cause: Option<Arc<str>>,
    },
    /// An operator's claim or pause began or ended.
    Operator {
        /// For a claim, `claimed`, `released`, `expired` or `resized`. Otherwise `paused`,
        /// `resumed`, `expired` or `restored`.
        action: &'static str,
        /// The manager of the claim.
        manager: Option<Arc<str>>,
        /// The claimed file. It is `None` if the event is not about a claim.
        file: Option<String>,
        /// The claimed value.
        value: Option<String>,
        /// How long the claim or pause lasts, in seconds.
        ttl: Option<u64>,
        /// The reason that the operator gave.
        reason: Option<String>,
    },
    /// A `CgroupOverride` began or ended.
    Override {
        /// Its name.
        name: Arc<str>,
        /// `started`, `expired` or `ended`.
        action: &'static str,
        /// The limits that it gives, by cgroup v2 file name.
        settings: BTreeMap<String, String>,
        /// How long it lasts if it is not ended early, in seconds.
        ttl: u64,
        /// The user who asked for it. The name ends in `(unverified)` if nothing has checked it.
        requester: String,
        /// The reason that the user gave.
        reason: String,
        /// Why it ended early.
        cause: Option<String>,
    },
    /// The OOM killer killed processes in a container.
    Oom {
        /// The number of processes killed. It exceeds the length of `victims` if some kills are
        /// known only from the kernel's counter.
        count: u64,
        /// The killed processes that the agent could identify.
        victims: Vec<Process>,
        /// The limit that triggered the OOM killer.
        limit: LimitHit,
        /// The container's memory settings, by file name.
        limits: BTreeMap<String, String>,
        /// The pod's memory settings, by file name.
        pod_limits: BTreeMap<String, String>,
        /// The container's child cgroup whose limit was hit, if `limit` is `child`.
        #[serde(skip_serializing_if = "Option::is_none")]
        child: Option<Box<ChildLimits>>,
        /// What the cgroup whose limit was hit held at the kill, if the kernel's log says.
        #[serde(skip_serializing_if = "Option::is_none")]
        usage: Option<UsageAtKill>,
        /// Whether the kill ended the container.
        fatal: bool,
    },
    /// The kernel holds a workload almost still at its `memory.high`.
    Stall {
        /// The value of `memory.high`, in bytes.
        high: u64,
        /// The memory in use, in bytes.
        usage: u64,
        /// The percentage of the time in which a process waited for memory. It is `None` without PSI.
        pressure: Option<u64>,
        /// The manager whose claim gives `memory.high` its value.
        manager: String,
        /// What the agent did: `lifted` or `reported`.
        action: &'static str,
        /// Why the value stays, if it does.
        reason: Option<String>,
    },
    /// Another process keeps overwriting a setting, so the agent slows its repairs.
    Contested(SettingReport),
    /// A setting differs from a value that is only audited, and so is not written.
    Audit(SettingReport),
    /// A setting cannot be enforced.
    Unenforced(SettingReport),
    /// A setting is enforced again.
    Enforced(SettingReport),
    /// A pod or container has ended, and the agent no longer tracks it.
    Collected {
        /// How the agent learned of the end.
        trigger: Trigger,
    },
    /// The agent removed an empty cgroup that the runtime left behind.
    Leftover {
        /// The path of the removed cgroup.
        cgroup: String,
    },
    /// A policy was loaded, changed or removed.
    Policy {
        /// The name of the policy.
        policy: String,
        /// `loaded`, `changed` or `removed`.
        action: &'static str,
    },
    /// A pod's gated change has reached another stage, or is waiting for a rule.
    Rollout {
        /// The policy that changes. It is `None` for the readiness check of a new pod.
        policy: Option<Arc<str>>,
        /// `waiting`, `approved`, `completed`, `failed` or `reverted`.
        action: &'static str,
        /// The transition rule that the change is waiting for.
        rule: Option<String>,
        /// Why the change is waiting, or why it failed.
        reason: Option<String>,
    },
    /// The agent received bad input, or has a problem of its own.
    Warning {
        /// A description of the problem.
        message: String,
    },
}

/// The fields of an event that says that a setting has entered a state.
#[derive(Clone, Debug, Serialize)]
pub struct SettingReport {
    /// The name of the cgroup file.
    pub file: String,
    /// The desired value, if there is one.
    pub wanted: Option<String>,
    /// The value in the file, if it could be read.
    pub found: Option<String>,
    /// The manager whose claim gives the desired value.
    pub manager: Option<String>,
    /// The name of the new [`State`].
    pub state: &'static str,
    /// Why the setting is in that state.
    pub reason: Option<String>,
    /// The process that last overwrote the setting, if the agent observed the write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<Writer>,
}

/// A cgroup that a container has made inside its own.
#[derive(Clone, Debug, Serialize)]
pub struct ChildLimits {
    /// Its path below the container's cgroup.
    pub cgroup: String,
    /// Its memory settings, by file name. There are none if it was removed before they were read.
    pub limits: BTreeMap<String, String>,
}

/// The memory of a cgroup at an OOM kill, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageAtKill {
    /// Everything that counted against the limit, including the kernel's own memory.
    pub total: u64,
    /// The anonymous memory, such as heaps and stacks.
    pub anon: u64,
    /// The page cache, without the shared memory.
    pub cache: u64,
    /// The shared memory, including the files in a tmpfs.
    pub shmem: u64,
}

/// The limit that triggered the OOM killer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitHit {
    /// The container's own memory limit.
    Container,
    /// The limit of a cgroup that the container has made inside its own.
    Child,
    /// The pod's memory limit.
    Pod,
    /// The limit of a QoS tier, or of the cgroup of all pods.
    Ancestor,
    /// The node ran out of memory.
    Node,
    /// The NUMA nodes of a cpuset or a memory policy ran out of memory.
    Numa,
    /// The kill is known only from a counter, which does not identify the limit.
    Unknown,
}

impl LimitHit {
    /// Returns the name that events and metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Child => "child",
            Self::Pod => "pod",
            Self::Ancestor => "ancestor",
            Self::Node => "node",
            Self::Numa => "numa",
            Self::Unknown => "unknown",
        }
    }
}

/// How the agent learned that a pod or container has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    /// The runtime reported it.
    Hook,
    /// A kernel event reported it.
    Kernel,
    /// A periodic scan found it.
    Sweep,
}

impl Trigger {
    /// Every trigger.
    pub const ALL: [Self; 3] = [Self::Hook, Self::Kernel, Self::Sweep];

    /// Returns the name that events and metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hook => "hook",
            Self::Kernel => "kernel",
            Self::Sweep => "sweep",
        }
    }
}

impl Detail {
    /// The values of an event's `type` field.
    pub const TYPES: &[&str] = &[
        "drift",
        "change",
        "operator",
        "override",
        "oom",
        "stall",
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
    /// Creates an event with the current time.
    pub fn new(name: Name, detail: Detail) -> Self {
        Self { time: SystemTime::now(), detail, name }
    }

    /// Returns whether a queue that holds `waiting` events has room for this one.
    pub fn fits_behind(&self, waiting: usize) -> bool {
        waiting < if self.is_protected() { 2 * MAX_WAITING_EVENTS } else { MAX_WAITING_EVENTS }
    }

    /// Returns whether the event only makes way for others of its kind when the history is full.
    pub fn is_protected(&self) -> bool {
        matches!(
            self.detail,
            Detail::Oom { .. } | Detail::Operator { .. } | Detail::Override { .. }
        )
    }

    /// Returns whether the pod's owner should see the event, as a Kubernetes event on the pod.
    pub fn concerns_owner(&self) -> bool {
        match &self.detail {
            Detail::Unenforced(setting) => setting.state != State::Gated.name(),
            other => {
                matches!(
                    other,
                    Detail::Oom { .. }
                        | Detail::Stall { .. }
                        | Detail::Contested(_)
                        | Detail::Override { .. }
                )
            }
        }
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn is_one(count: &u64) -> bool {
    *count == 1
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}
