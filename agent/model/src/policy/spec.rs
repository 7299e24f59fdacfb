//! The fields of a `CgroupPolicy`, as they are written.
//!
//! The doc comments on the types that derive `JsonSchema`, and on their fields, are the
//! descriptions in the CRD.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};

use super::selector::Selector;

pub const API_VERSION: &str = "cgwarden.io/v1alpha1";
/// The `kind` of a policy.
pub const KIND: &str = "CgroupPolicy";

/// The pattern of an amount in the CRD. It is approximate: the agent validates the rest, and
/// reports errors in the policy's status.
const AMOUNT: &str = r"^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$";

/// A number or a string. What it means depends on its field.
#[derive(Clone, Debug, Deserialize)]
pub struct Text(pub String);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Document {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    pub metadata: Metadata,
    pub spec: Spec,
    #[serde(rename = "status", default)]
    _status: IgnoredAny,
}

/// The part of `metadata` that is read. An object from a cluster has many more fields.
#[derive(Debug, Deserialize)]
pub struct Metadata {
    pub name: String,
}

/// Cgroup settings for the pods and containers that the selector matches.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("required" = ["selector"]))]
pub struct Spec {
    /// Where policies disagree, the higher priority wins, and then the name that sorts last.
    pub priority: i32,
    pub mode: Mode,
    pub failure_policy: FailurePolicy,
    pub on_shrink: OnShrink,
    pub on_stall: OnStall,
    pub on_foreign_write: OnForeignWrite,
    /// Lets the pod follow its containers: its limits rise by what they gain, and it is idle if they all are.
    pub with_pod: bool,
    /// Which pods and containers the policy is for. `{}` selects all.
    pub selector: Option<Selector>,
    /// Settings for each selected container's cgroup.
    pub container: Section,
    /// Settings for each selected pod's own cgroup, less what kubelet resizes. No percentages.
    pub pod: Section,
    /// A higher CPU limit for each start of a selected container.
    pub boost: Option<BoostFields>,
    /// Additions to new pods and containers.
    pub inject: Inject,
    /// The files, such as `memory.high`, that selected pods may set with `set.cgwarden.io/FILE` annotations.
    pub allow_annotations: Vec<String>,
    /// Lets `CgroupOverride` objects raise limits of the selected containers for a time.
    pub allow_overrides: Option<AllowOverridesFields>,
    /// Files, such as `cpuset.cpus`, that keep their value for a container's life. No later policy or operator can change them.
    pub immutable: Vec<String>,
    /// Names of `PodTransitionRule` objects in each pod's namespace, which gate this policy's changes to running pods.
    pub transition_rules: Vec<String>,
}

/// Enforce writes the settings. Audit only reports what would change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Mode {
    /// Write the settings, and repair drift.
    #[default]
    Enforce,
    /// Only report what would change.
    Audit,
}

/// Fail refuses to create a container whose settings cannot be met. Ignore lets it start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    /// Let the operation go ahead.
    #[default]
    Ignore,
    /// Refuse the operation.
    Fail,
}

/// Defer holds back a limit that is below what is in use. Force writes it, which can kill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum OnShrink {
    #[default]
    Defer,
    Force,
}

/// What happens to a `memory.high` that stalls its workload. Lift takes it away until usage has fallen. Report keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum OnStall {
    /// Give `memory.high` the runtime's value until usage has fallen.
    #[default]
    Lift,
    /// Keep the value.
    Report,
}

/// What happens when another process writes a file that the agent keeps for a selected container. Repair puts the value back. Deny also has the kernel refuse writes from pods and login sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum OnForeignWrite {
    /// Put the value back.
    #[default]
    Repair,
    /// Refuse writes from pods and login sessions, and repair the others.
    Deny,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoostFields {
    /// The limit during the boost: a percentage of the runtime's limit, CPUs, or `max`.
    #[schemars(extend("pattern" = AMOUNT))]
    pub cpu: Text,
    #[serde(default)]
    pub until: Until,
    /// The longest that a boost lasts. The default is `2m`, and the most is `15m`.
    pub timeout: Option<Text>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AllowOverridesFields {
    /// The limits that may be raised, such as `memory.max` and `cpu.max`.
    pub files: Vec<String>,
    /// The highest value, as a share of the runtime's limit, such as `200%`.
    #[schemars(extend("pattern" = AMOUNT))]
    pub at_most: Text,
    /// The longest that an override lasts, such as `4h`. Consecutive ones count together.
    #[serde(rename = "maxTTL")]
    pub max_ttl: Text,
}

/// With Ready, the boost ends when the container passes its probes, or else at the timeout. With Timeout, it lasts until the timeout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Until {
    /// The container has passed its readiness or startup probe.
    #[default]
    Ready,
    /// The timeout has passed.
    Timeout,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Section {
    /// CPU weight, bandwidth and burst.
    pub cpu: Cpu,
    /// The CPUs and memory nodes to run on.
    pub cpuset: Cpuset,
    /// Memory protection, throttling and limits.
    pub memory: Memory,
    /// Huge page limits by page size, such as `2MB: 64Mi`.
    pub hugetlb: BTreeMap<String, Text>,
    /// From -1000 to 1000. Set when a container is created, and not for pods.
    #[schemars(range(min = -1000, max = 1000))]
    pub oom_score_adj: Option<i64>,
    /// Bandwidth and operation limits by disk.
    pub io: Vec<Io>,
    /// Other cgroup v2 files by name, such as `pids.max: 512`.
    pub unified: BTreeMap<String, Text>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    /// The share of CPU time under contention, from 1 to 10000.
    #[schemars(extend("minimum" = 1, "maximum" = 10_000))]
    pub weight: Option<Text>,
    /// CPUs, such as `1500m`; a percentage of the runtime's limit; or `max`.
    #[schemars(extend("pattern" = AMOUNT))]
    pub limit: Option<Text>,
    /// The length of a bandwidth period, from `1ms` to `1s`.
    pub period: Option<Text>,
    /// Unused time that may be saved up: a duration, CPUs, or a percentage of the runtime's limit.
    #[schemars(extend("pattern" = AMOUNT))]
    pub burst: Option<Text>,
    /// Run only when nothing else wants the CPU.
    pub idle: Option<bool>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cpuset {
    /// A list of CPUs, such as `0-3,8`.
    pub cpus: Option<Text>,
    /// A list of NUMA nodes.
    pub mems: Option<Text>,
    /// Use the lists as they are, instead of their intersection with what kubelet gave.
    pub r#override: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Memory {
    /// Memory that is never reclaimed. Each amount is a quantity, `max`, `80%`, `80% of max`, `80% of request` or `80% of role`.
    #[schemars(extend("pattern" = AMOUNT))]
    pub min: Option<Text>,
    /// Memory that is reclaimed last.
    #[schemars(extend("pattern" = AMOUNT))]
    pub low: Option<Text>,
    /// Above this, the cgroup is throttled and reclaimed from.
    #[schemars(extend("pattern" = AMOUNT))]
    pub high: Option<Text>,
    /// Above this, the OOM killer runs.
    #[schemars(extend("pattern" = AMOUNT))]
    pub max: Option<Text>,
    /// Swap alone, not memory plus swap.
    #[schemars(extend("pattern" = AMOUNT))]
    pub swap: Option<Text>,
    /// Whether an OOM kill takes every process of the cgroup.
    pub oom_group: Option<bool>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Io {
    /// A device node, any path on a mounted disk, or `MAJ:MIN`. Each node finds the whole disk.
    pub device: String,
    /// Bytes read a second.
    #[schemars(extend("pattern" = AMOUNT))]
    pub rbps: Option<Text>,
    /// Bytes written a second.
    #[schemars(extend("pattern" = AMOUNT))]
    pub wbps: Option<Text>,
    /// Reads a second.
    #[schemars(extend("pattern" = AMOUNT))]
    pub riops: Option<Text>,
    /// Writes a second.
    #[schemars(extend("pattern" = AMOUNT))]
    pub wiops: Option<Text>,
}

/// Additions to new pods and containers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Inject {
    /// Environment variables. They replace the container's own of the same name.
    pub env: BTreeMap<String, String>,
    /// Container annotations, as the runtime sees them.
    pub annotations: BTreeMap<String, String>,
    /// Sandbox labels, as the runtime sees them. Only behind the hook proxy.
    pub pod_labels: BTreeMap<String, String>,
    /// Sandbox annotations, as the runtime sees them. Only behind the hook proxy.
    pub pod_annotations: BTreeMap<String, String>,
}
