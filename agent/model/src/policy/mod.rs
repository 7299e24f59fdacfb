//! The documents that users write, and the claims that policies make. No I/O.

mod amount;
mod annotations;
mod app;
mod catalog;
mod cluster;
mod compile;
mod crd;
mod floor;
pub mod flow;
pub mod koordinator;
mod labels;
mod manager;
mod object;
mod parse;
mod rule;
mod selector;
mod spec;
pub mod transition;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::{
    annotations::Annotations,
    app::{App, Member, Role},
    catalog::{Catalog, Loaded, Stored, Version},
    cluster::{Amounts, Declared, NodeInfo, PodSpec},
    crd::{GROUP, PLURAL, VERSION, definition},
    floor::Floor,
    flow::{FlowSchema, PriorityLevel},
    labels::LabelSelector,
    manager::Manager,
    object::{Id, Kind, Object},
    parse::typed_rules,
    rule::{Basis, Rule},
    selector::Subject,
    spec::{FailurePolicy, Inject, KIND, Mode},
    transition::TransitionRules,
};
use self::{selector::Selector, spec::OnShrink};
use crate::{
    identity::Level,
    setting::{File, Key, Node, State, Value},
};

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
    /// The names of its transition rules.
    pub gates: BTreeSet<String>,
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

    pub fn is_gated(&self) -> bool {
        !self.gates.is_empty()
    }

    /// Whether it differs at most in whom it selects, and how.
    pub fn sets_the_same(&self, other: &Self) -> bool {
        (&self.container, &self.pod, self.on_shrink)
            == (&other.container, &other.pod, other.on_shrink)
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
        let rules = match subject.level {
            Level::Pod => &self.pod,
            Level::Container(_) => &self.container,
        };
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
        let mut all: Vec<_> =
            rules.files.iter().map(|(key, rule)| (key.clone(), rule.clone())).collect();
        for (key, rule) in io {
            // Two paths can be on one disk here, and on two elsewhere.
            match (all.iter_mut().find(|(known, _)| *known == key), &rule) {
                (
                    Some((_, Rule::Fixed(Value::Fields(known)))),
                    Rule::Fixed(Value::Fields(more)),
                ) => {
                    known.iter_mut().zip(more).for_each(|(known, more)| *known = *more.min(known));
                }
                _ => all.push((key, rule)),
            }
        }
        all
    }
}

#[cfg(any(test, feature = "examples"))]
impl Policy {
    /// A policy from the inside of its `spec`, which selects everything unless it says otherwise.
    pub fn example(name: &str, spec: &str) -> Result<Self, Vec<crate::document::Problem>> {
        match Object::compile(&object::example(Kind::Policy, name, spec))?.1 {
            Object::Policy(policy) => Ok(Arc::unwrap_or_clone(policy)),
            other => panic!("{other:?}"),
        }
    }
}
