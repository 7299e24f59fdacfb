//! A `CgroupPolicy` after validation.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Boost, FailurePolicy, Inject, Manager, Mode, OnForeignWrite, OnStall, Rule,
    allow_overrides::AllowOverrides, selector::Selector, spec::OnShrink,
};
use crate::setting::{File, Key, Value};

/// A valid policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// The policy's `metadata.name`.
    pub name: Arc<str>,
    /// The policy's precedence. Where policies disagree, the higher priority wins.
    pub priority: i32,
    /// Whether the settings are written or only audited.
    pub mode: Mode,
    pub(super) on_failure: FailurePolicy,
    pub(super) on_shrink: OnShrink,
    /// What happens when the policy's `memory.high` stalls a workload.
    pub on_stall: OnStall,
    /// Whether the kernel denies foreign writes to the selected containers' files.
    pub on_foreign_write: OnForeignWrite,
    /// Whether a pod's limits and its `cpu.idle` follow those that the policy gives its containers.
    pub with_pod: bool,
    /// The boost for each start of a selected container.
    pub boost: Option<Boost>,
    pub(super) selector: Selector,
    pub(super) container: Rules,
    pub(super) pod: Rules,
    /// The `oom_score_adj` for new containers.
    pub oom_score_adj: Option<i64>,
    /// The environment variables, labels and annotations to add to new pods and containers.
    pub inject: Inject,
    /// The files that pods may set through annotations.
    pub(super) annotatable: Vec<File>,
    /// How far overrides may raise the limits of a selected container.
    pub allow_overrides: Option<AllowOverrides>,
    /// The files that keep their value for the life of a container.
    pub immutable: Vec<File>,
    /// The names of the transition rules that gate this policy's changes to running pods.
    pub gates: BTreeSet<String>,
}

/// The rules of a policy's `container` section or of its `pod` section.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Rules {
    pub(super) files: BTreeMap<Key, Rule>,
    /// The `io.max` limits, by the device as it was written. Each node resolves the device itself.
    pub(super) io: BTreeMap<String, Value>,
}

impl Policy {
    /// Returns the manager that the policy's claims belong to.
    pub fn manager(&self) -> Manager {
        Manager::Policy(Arc::clone(&self.name))
    }

    /// Returns whether transition rules gate the policy's changes.
    pub fn is_gated(&self) -> bool {
        !self.gates.is_empty()
    }

    /// Returns whether the policy has settings for a pod's own cgroup.
    pub fn has_pod_settings(&self) -> bool {
        self.pod != Rules::default()
    }

    /// Returns whether both policies have the same cgroup settings, `onShrink` and `withPod`.
    pub fn sets_the_same(&self, other: &Self) -> bool {
        (&self.container, &self.pod, self.on_shrink, self.with_pod)
            == (&other.container, &other.pod, other.on_shrink, other.with_pod)
    }

    /// Returns whether a limit is written even if it is below the current usage.
    pub fn forces(&self) -> bool {
        self.on_shrink == OnShrink::Force
    }

    /// Returns whether selected pods may set this file through an annotation.
    pub fn allows_annotation(&self, file: File) -> bool {
        self.annotatable.contains(&file)
    }

    /// Returns whether the creation of a container in `namespace` fails if the policy cannot be
    /// met. In `kube-system` it fails only if the selector lists that namespace.
    pub fn fails_in(&self, namespace: &str) -> bool {
        self.on_failure == FailurePolicy::Fail
            && (namespace != "kube-system"
                || self.selector.namespaces.iter().flatten().any(|n| n == namespace))
    }

    /// Returns the devices that must be resolved in [`Node::disks`](crate::setting::Node::disks).
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.container.io.keys().chain(self.pod.io.keys())
    }
}

#[cfg(any(test, feature = "examples"))]
impl Policy {
    /// Builds a policy for tests from the contents of its `spec`. The selector defaults to every
    /// pod.
    pub fn example(name: &str, spec: &str) -> Result<Self, Vec<crate::document::Problem>> {
        use super::{Kind, Object, object};

        match Object::compile(&object::example(Kind::Policy, name, spec))?.1 {
            Object::Policy(policy) => Ok(Arc::unwrap_or_clone(policy)),
            other => panic!("{other:?}"),
        }
    }
}
