//! `CgroupPolicy` documents, their selectors, and the claims that they make. No I/O.

mod amount;
mod annotations;
mod catalog;
mod cluster;
mod compile;
mod crd;
pub mod koordinator;
mod rule;
mod selector;
mod spec;

use std::{collections::BTreeMap, fmt, sync::Arc};

pub use self::{
    annotations::Annotations,
    catalog::{Catalog, Loaded, Stored},
    cluster::{Amounts, Declared, NodeInfo, PodSpec},
    compile::typed_rules,
    crd::{GROUP, PLURAL, VERSION, definition},
    rule::{Basis, Rule},
    selector::Subject,
    spec::{FailurePolicy, Inject, KIND, Mode},
};
use self::{selector::Selector, spec::OnShrink};
use crate::setting::{File, Invalid, Key, Node, State, Value};

/// A valid policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub name: Arc<str>,
    pub priority: i32,
    pub mode: Mode,
    on_failure: FailurePolicy,
    on_shrink: OnShrink,
    selector: Selector,
    container: Rules,
    pod: Rules,
    pub oom_score_adj: Option<i64>,
    pub inject: Inject,
    /// The files that pods may set through annotations.
    annotatable: Vec<File>,
    pub immutable: Vec<File>,
}

/// What a policy wants of one cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Rules {
    files: BTreeMap<Key, Rule>,
    /// Limits by device as written, which each node resolves for itself.
    io: BTreeMap<String, Value>,
}

impl Policy {
    pub fn manager(&self) -> Manager {
        Manager::Policy(Arc::clone(&self.name))
    }

    /// Whether the guard is skipped.
    pub fn forces(&self) -> bool {
        self.on_shrink == OnShrink::Force
    }

    pub fn selects(&self, subject: &Subject<'_>, node: &NodeInfo) -> bool {
        self.selector.matches_node(&node.labels) && self.selector.matches(&self.name, subject)
    }

    pub fn allows_annotation(&self, file: File) -> bool {
        self.annotatable.contains(&file)
    }

    /// Whether a container in `namespace` is refused when this policy cannot be met.
    pub fn fails_in(&self, namespace: &str) -> bool {
        self.on_failure == FailurePolicy::Fail
            && (namespace != "kube-system"
                || self.selector.namespaces.iter().any(|n| n == namespace))
    }

    /// The devices that [`Node::disks`] must hold.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.container.io.keys().chain(self.pod.io.keys())
    }

    /// The rules for the subject's cgroup.
    pub fn rules(&self, subject: &Subject<'_>, node: &Node) -> Vec<(Key, Rule)> {
        let rules = if subject.container.is_some() { &self.container } else { &self.pod };
        let io = rules.io.iter().map(|(device, limits)| match node.disks.get(device) {
            Some(Ok(disk)) => {
                (Key::with_line(File::IoMax, &disk.to_string()), Rule::Fixed(limits.clone()))
            }
            missing => {
                let why = missing.and_then(|disk| disk.clone().err()).unwrap_or_default();
                (
                    Key::with_line(File::IoMax, device),
                    Rule::Impossible(State::Unresolved.because(why)),
                )
            }
        });
        rules.files.iter().map(|(key, rule)| (key.clone(), rule.clone())).chain(io).collect()
    }
}

/// Who makes a claim.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Manager {
    /// Kubelet, and whatever else shaped the runtime's request.
    Runtime,
    /// Koordinator's labels and annotations.
    Koordinator,
    /// The pod's `set.cgwarden.io` annotations.
    Annotation,
    Policy(Arc<str>),
    Operator(Arc<str>),
}

impl Manager {
    /// Checks a name that an operator gives, which must not pass for another kind of manager.
    pub fn operator_name(name: &str) -> Result<Arc<str>, Invalid> {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:".contains(c));
        let is_taken = [Self::Runtime, Self::Koordinator, Self::Annotation]
            .iter()
            .any(|other| other.to_string() == name);
        if is_plain && !is_taken && (1..=128).contains(&name.len()) {
            return Ok(name.into());
        }
        Err(Invalid::new(
            name,
            "a manager's name: up to 128 letters, digits and -_.@:, and not runtime, koordinator or annotation",
        ))
    }
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Runtime => f.write_str("runtime"),
            Self::Koordinator => f.write_str("koordinator"),
            Self::Annotation => f.write_str("annotation"),
            Self::Policy(name) => write!(f, "policy/{name}"),
            Self::Operator(name) => f.write_str(name),
        }
    }
}

#[cfg(test)]
impl Policy {
    /// A policy from the inside of its `spec`, which selects everything unless it says otherwise.
    pub fn example(name: &str, spec: &str) -> Result<Self, Vec<crate::document::Problem>> {
        let selector = if spec.contains("selector") { "" } else { "selector: {}, " };
        let text = format!(
            "{{apiVersion: cgwarden.io/v1alpha1, kind: CgroupPolicy, metadata: {{name: {name}}}, spec: {{{selector}{spec}}}}}"
        );
        Self::compile(&crate::document::parse(text.as_bytes()).remove(0).unwrap())
    }
}
