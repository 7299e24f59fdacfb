//! The kinds of document, and what they have in common.

use std::{fmt, sync::Arc};

use super::{
    App, FlowSchema, Policy, PriorityLevel, TransitionRules, manifest::check_name,
    spec::API_VERSION,
};
use crate::{
    document::{Checker, Problem, Tree},
    setting::Invalid,
};

/// The kind of a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A `CgroupPolicy`.
    Policy,
    /// Kuperator's `PodTransitionRule`.
    Rules,
    /// KubeDirector's `KubeDirectorApp`.
    App,
    /// A `FlowSchema`.
    Schema,
    /// A `PriorityLevelConfiguration`.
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

    /// Returns the value of the `kind` field.
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => super::KIND,
            Self::Rules => "PodTransitionRule",
            Self::App => "KubeDirectorApp",
            Self::Schema => "FlowSchema",
            Self::Level => "PriorityLevelConfiguration",
        }
    }

    /// Returns the origin of an object from the cluster, which takes the place of a file's path.
    pub fn cluster_origin(self, name: &str) -> String {
        format!("{}/{name}", self.name().to_lowercase())
    }

    /// Returns the accepted values of `apiVersion`, newest first.
    pub fn api_versions(self) -> &'static [&'static str] {
        match self {
            Self::Policy => &[API_VERSION],
            Self::Rules => &["apps.kusionstack.io/v1alpha1"],
            Self::App => &["kubedirector.hpe.com/v1beta1"],
            Self::Schema | Self::Level => FLOW_CONTROL,
        }
    }

    /// Reads the `kind` field. A document without one is treated as a policy, whose validation then
    /// reports the missing field.
    fn of(tree: &Tree) -> Result<Self, Invalid> {
        let name = tree.get("kind").map_or(super::KIND, |kind| kind.text(&[]).unwrap_or_default());
        let known = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL
            .into_iter()
            .find(|kind| kind.name() == name)
            .ok_or_else(|| Invalid::new(name, known()))
    }
}

/// The identity of a document, which is unique within a catalog.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    /// The document's kind.
    pub kind: Kind,
    /// The document's `metadata.name`.
    pub name: Arc<str>,
    /// The document's namespace. It is empty for a cluster-scoped kind, and for a file's object
    /// that applies in every namespace.
    pub namespace: Arc<str>,
}

impl Id {
    /// Creates an id from its parts.
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, name: name.into(), namespace: namespace.into() }
    }

    pub(super) fn of(tree: &Tree) -> Option<Self> {
        let kind = Kind::of(tree).ok()?;
        let namespace = match kind {
            Kind::Rules | Kind::App => tree.text(&["metadata", "namespace"]),
            Kind::Policy | Kind::Schema | Kind::Level => None,
        };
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
    /// A `CgroupPolicy`.
    Policy(Arc<Policy>),
    /// A `PodTransitionRule`.
    Rules(Arc<TransitionRules>),
    /// A `KubeDirectorApp`.
    App(Arc<App>),
    /// A `FlowSchema`.
    Schema(Arc<FlowSchema>),
    /// A `PriorityLevelConfiguration`.
    Level(Arc<PriorityLevel>),
}

impl Object {
    /// Validates a document. Returns its id, the object and any warnings, or else all of its
    /// errors.
    pub fn compile(tree: &Tree) -> Result<(Id, Self, Vec<Problem>), Vec<Problem>> {
        Self::compile_as(tree, false)
    }

    /// Compiles a stored document. It was valid when it was stored, so it stays in force as far as
    /// it can be read, even if this version's validation is stricter.
    pub fn compile_stored(tree: &Tree) -> Result<(Id, Self, Vec<Problem>), Vec<Problem>> {
        Self::compile_as(tree, true)
    }

    fn compile_as(tree: &Tree, is_stored: bool) -> Result<(Id, Self, Vec<Problem>), Vec<Problem>> {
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
        if is_stored && object.is_some() {
            checker.overlook_problems();
        }
        let notes = std::mem::take(&mut checker.notes);
        checker.finish(Id::of(tree).zip(object).map(|(id, object)| (id, object, notes)))
    }
}

/// Builds a document for tests from the contents of its `spec`. A policy's selector defaults to
/// every pod.
#[cfg(any(test, feature = "examples"))]
pub(super) fn example(kind: Kind, name: &str, spec: &str) -> Tree {
    let selector =
        if kind == Kind::Policy && !spec.contains("selector") { "selector: {}, " } else { "" };
    let (version, kind) = (kind.api_versions()[0], kind.name());
    let text = format!(
        "{{apiVersion: {version}, kind: {kind}, metadata: {{name: {name}}}, spec: {{{selector}{spec}}}}}"
    );
    crate::document::parse(text.as_bytes()).remove(0).expect("an example is valid YAML")
}

#[cfg(any(test, feature = "examples"))]
impl Object {
    /// Compiles a document for tests. Returns the object and its warnings, or else its errors, as
    /// text.
    pub fn example(kind: Kind, name: &str, spec: &str) -> Result<(Self, Vec<String>), Vec<String>> {
        let texts = |problems: Vec<Problem>| problems.iter().map(ToString::to_string).collect();
        Self::compile(&example(kind, name, spec))
            .map(|(_, object, notes)| (object, texts(notes)))
            .map_err(texts)
    }
}
