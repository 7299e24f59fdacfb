//! The `selector` field of a policy. The doc comments on its types are the CRD's descriptions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::labels::{self, Requirement};
use crate::{document::Checker, identity::Qos};

/// Every part that is given must match. An empty list of choices matches nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    /// The pod is in one of these namespaces.
    pub(super) namespaces: Option<Vec<String>>,
    /// The pod has all of these labels.
    pub(super) match_labels: BTreeMap<String, String>,
    /// The pod's labels meet all of these requirements.
    pub(super) match_expressions: Vec<Requirement>,
    /// The pod has one of these classes.
    pub(super) qos_classes: Option<Vec<Qos>>,
    /// The pod runs under one of these handlers. "" is the default one.
    pub(super) runtime_handlers: Option<Vec<String>>,
    /// The node has all of these labels.
    node_labels: BTreeMap<String, String>,
    /// The container has one of these names. The `pod` section does not depend on this.
    pub(super) containers: Option<Vec<String>>,
    /// The pod is a member of a KubeDirector cluster, with this app and role if those are given.
    pub(super) kube_director: Option<Membership>,
    /// A canary: only this share of the matching pods. A pod stays in as the share grows.
    #[schemars(range(max = 100))]
    pub(super) percent: Option<u32>,
}

/// A member of a KubeDirector cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Membership {
    /// The name of its `KubeDirectorApp`.
    pub(super) app: Option<String>,
    /// The id of its role.
    pub(super) role: Option<String>,
}

impl Selector {
    pub(super) fn check(&self, checker: &mut Checker<'_>) {
        if self.percent.is_some_and(|percent| percent > 100) {
            checker.refuse("percent", "must be from 0 to 100");
        }
        let choices = [
            ("namespaces", self.namespaces.as_ref().map(Vec::len)),
            ("qosClasses", self.qos_classes.as_ref().map(Vec::len)),
            ("runtimeHandlers", self.runtime_handlers.as_ref().map(Vec::len)),
            ("containers", self.containers.as_ref().map(Vec::len)),
        ];
        for (field, _) in choices.into_iter().filter(|(_, count)| *count == Some(0)) {
            checker.note(field, "is an empty list, so it matches nothing");
        }
        for field in ["matchLabels", "matchExpressions", "nodeLabels"] {
            if *self == Self::default()
                && checker.written().and_then(|all| all.get(field)).is_some()
            {
                checker.note(field, "is empty, so the policy selects every pod");
            }
        }
        labels::check_labels("matchLabels", &self.match_labels, checker);
        labels::check_labels("nodeLabels", &self.node_labels, checker);
        Requirement::check_all(&self.match_expressions, checker);
    }

    pub(super) fn label_bits(&self) -> u64 {
        labels::bits(&self.match_labels)
    }

    pub(super) fn matches_node(&self, labels: &BTreeMap<String, String>) -> bool {
        labels::has_all(labels, &self.node_labels)
    }
}
