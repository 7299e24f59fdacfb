//! Kubernetes label selectors.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{document::Checker, setting::Invalid};

/// A Kubernetes label selector. An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Requirement {
    /// The label's name.
    key: String,
    operator: Operator,
    /// Needed for `In` and `NotIn`, and not allowed otherwise.
    #[serde(default)]
    values: Vec<String>,
}

/// How the label relates to the values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    /// Validates the selector. This also ensures that no label can change the meaning of
    /// [`Self::query`].
    pub(super) fn check(&self, checker: &mut Checker<'_>) {
        check_labels("matchLabels", &self.match_labels, checker);
        Requirement::check_all(&self.match_expressions, checker);
    }

    /// Returns whether the labels meet every requirement.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        has_all(labels, &self.match_labels)
            && self.match_expressions.iter().all(|requirement| requirement.is_met(labels))
    }

    /// Formats the selector as the API server and `kubectl --selector` accept it.
    pub fn query(&self) -> String {
        let plain = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let listed = self.match_expressions.iter().map(Requirement::query);
        plain.chain(listed).collect::<Vec<_>>().join(",")
    }
}

pub(super) fn has_all(
    labels: &BTreeMap<String, String>,
    needed: &BTreeMap<String, String>,
) -> bool {
    needed.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Hashes each label to one of 64 bits. A pod whose labels lack one of a selector's bits cannot
/// match that selector.
pub(super) fn bits(labels: &BTreeMap<String, String>) -> u64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    labels.iter().fold(0, |bits, label| bits | 1 << (hasher.hash_one(label) % 64))
}

pub(super) fn check_labels(
    field: &str,
    labels: &BTreeMap<String, String>,
    checker: &mut Checker<'_>,
) {
    labels
        .iter()
        .flat_map(|(key, value)| [key, value])
        .for_each(|text| check_text(field, text, checker));
}

fn check_text(field: &str, text: &str, checker: &mut Checker<'_>) {
    if !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
        checker.refuse(field, Invalid::new(text, "a label's name or value"));
    }
}

impl Requirement {
    pub(super) fn check_all(requirements: &[Self], checker: &mut Checker<'_>) {
        for (index, requirement) in requirements.iter().enumerate() {
            for text in requirement.values.iter().chain([&requirement.key]) {
                check_text("matchExpressions", text, checker);
            }
            let takes_values = matches!(requirement.operator, Operator::In | Operator::NotIn);
            if takes_values == requirement.values.is_empty() {
                let verb = if takes_values { "needs" } else { "takes no" };
                let message = format!("{:?} {verb} values", requirement.operator);
                checker.within("matchExpressions", |checker| checker.refuse(index, message));
            }
        }
    }

    fn query(&self) -> String {
        let Self { key, operator, values } = self;
        match operator {
            Operator::In => format!("{key} in ({})", values.join(",")),
            Operator::NotIn => format!("{key} notin ({})", values.join(",")),
            Operator::Exists => key.clone(),
            Operator::DoesNotExist => format!("!{key}"),
        }
    }

    pub(super) fn is_met(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.key);
        let listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
