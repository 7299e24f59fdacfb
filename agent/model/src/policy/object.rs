//! The kinds of document, and what they have in common.

use std::{fmt, sync::Arc};

use serde::Deserialize;

use super::{App, FlowSchema, Policy, PriorityLevel, TransitionRules, spec::API_VERSION};
use crate::{
    document::{Checker, Problem, Tree},
    setting::Invalid,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Policy,
    Rules,
    App,
    Schema,
    Level,
}

const FLOW_CONTROL: &[&str] = &[
    "flowcontrol.apiserver.k8s.io/v1",
    "flowcontrol.apiserver.k8s.io/v1beta3",
    "flowcontrol.apiserver.k8s.io/v1beta2",
    "flowcontrol.apiserver.k8s.io/v1beta1",
    "flowcontrol.apiserver.k8s.io/v1alpha1",
];

impl Kind {
    const ALL: [Self; 5] = [Self::Policy, Self::Rules, Self::App, Self::Schema, Self::Level];

    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => super::KIND,
            Self::Rules => "PodTransitionRule",
            Self::App => "KubeDirectorApp",
            Self::Schema => "FlowSchema",
            Self::Level => "PriorityLevelConfiguration",
        }
    }

    /// What stands in place of a file's path, for an object from the cluster.
    pub fn cluster_origin(self, name: &str) -> String {
        format!("{}/{name}", self.name().to_lowercase())
    }

    /// The newest first.
    pub fn api_versions(self) -> &'static [&'static str] {
        match self {
            Self::Policy => &[API_VERSION],
            Self::Rules => &["apps.kusionstack.io/v1alpha1"],
            Self::App => &["kubedirector.hpe.com/v1beta1"],
            Self::Schema | Self::Level => FLOW_CONTROL,
        }
    }

    /// A document with no kind is held against the fields of a policy, which says what it lacks.
    fn of(tree: &Tree) -> Result<Self, Invalid> {
        let name = tree.get("kind").map_or(super::KIND, |kind| kind.text(&[]).unwrap_or_default());
        let known = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL
            .into_iter()
            .find(|kind| kind.name() == name)
            .ok_or_else(|| Invalid::new(name, known()))
    }
}

/// What a document is called. No two that are loaded have the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub kind: Kind,
    pub name: Arc<str>,
    /// Empty for a kind that has none, and for a file's object that counts in every namespace.
    pub namespace: Arc<str>,
}

impl Id {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, name: name.into(), namespace: namespace.into() }
    }

    pub(super) fn of(tree: &Tree) -> Option<Self> {
        let kind = Kind::of(tree).ok()?;
        let namespace = tree
            .text(&["metadata", "namespace"])
            .filter(|_| matches!(kind, Kind::Rules | Kind::App));
        Some(Self::new(kind, namespace.unwrap_or_default(), tree.text(&["metadata", "name"])?))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == Kind::Policy { "policy" } else { self.kind.name() };
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{kind} {}{slash}{}", self.namespace, self.name)
    }
}

/// A valid document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Policy(Arc<Policy>),
    Rules(Arc<TransitionRules>),
    App(Arc<App>),
    Schema(Arc<FlowSchema>),
    Level(Arc<PriorityLevel>),
}

/// The part of a document that its kind decides.
#[derive(Deserialize)]
pub(super) struct Body<T> {
    pub spec: T,
}

impl Object {
    /// With its name and its notes, or else everything that is wrong with it.
    pub fn compile(tree: &Tree) -> Result<(Id, Self, Vec<Problem>), Vec<Problem>> {
        let mut checker = Checker::new(tree);
        let Some(kind) = checker.take("kind", Kind::of(tree)) else { return checker.finish(None) };
        let name = tree.text(&["metadata", "name"]).unwrap_or_default();
        let object = match kind {
            Kind::Policy => Policy::compile(&mut checker).map(Arc::new).map(Self::Policy),
            Kind::Rules => TransitionRules::compile(&mut checker).map(Arc::new).map(Self::Rules),
            Kind::App => App::compile(tree, &mut checker).map(Arc::new).map(Self::App),
            Kind::Schema => FlowSchema::compile(name, &mut checker).map(Arc::new).map(Self::Schema),
            Kind::Level => {
                PriorityLevel::compile(name, &mut checker).map(Arc::new).map(Self::Level)
            }
        };
        if object.is_some() || kind != Kind::Policy {
            let version = tree.text(&["apiVersion"]).unwrap_or_default();
            if !kind.api_versions().contains(&version) {
                checker.refuse("apiVersion", Invalid::new(version, kind.api_versions()[0]));
            }
            let longest = if kind == Kind::App { 63 } else { 253 };
            checker.within("metadata", |checker| checker.take("name", check_name(name, longest)));
        }
        let notes = std::mem::take(&mut checker.notes);
        checker.finish(Id::of(tree).zip(object).map(|(id, object)| (id, object, notes)))
    }
}

/// The rule of Kubernetes, so that a file can move to a cluster as it is.
pub(super) fn check_name(name: &str, longest: usize) -> Result<(), Invalid> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() > longest {
        return Err(Invalid(format!("a name has at most {longest} characters")));
    }
    let valid = name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|c| plain(c) || c == '-' || c == '.');
    valid
        .then_some(())
        .ok_or_else(|| Invalid::new(name, "a name of lower-case letters, digits, - and ."))
}

/// A document from the inside of its `spec`. A policy selects everything unless it says otherwise.
#[cfg(any(test, feature = "examples"))]
pub(super) fn example(kind: Kind, name: &str, spec: &str) -> Tree {
    let selector =
        if kind == Kind::Policy && !spec.contains("selector") { "selector: {}, " } else { "" };
    let (version, kind) = (kind.api_versions()[0], kind.name());
    let text = format!(
        "{{apiVersion: {version}, kind: {kind}, metadata: {{name: {name}}}, spec: {{{selector}{spec}}}}}"
    );
    crate::document::parse(text.as_bytes()).remove(0).unwrap()
}

#[cfg(any(test, feature = "examples"))]
impl Object {
    /// With its notes, or else its problems, as text.
    pub fn example(kind: Kind, name: &str, spec: &str) -> Result<(Self, Vec<String>), Vec<String>> {
        let texts = |problems: Vec<Problem>| problems.iter().map(ToString::to_string).collect();
        Self::compile(&example(kind, name, spec))
            .map(|(_, object, notes)| (object, texts(notes)))
            .map_err(texts)
    }
}
