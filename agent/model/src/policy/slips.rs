//! Refuses the slips that would widen a policy or drop one of its safeguards.

use crate::{
    document::{Checker, Shape},
    setting::nearest,
};

/// The fields of `spec` whose absence is the less careful choice. None of them may be left without
/// a value, and neither may a field inside them.
pub(super) const GUARDED_FIELDS: [&str; 4] = ["selector", "mode", "immutable", "transitionRules"];

/// The fields of Kubernetes's `ObjectMeta`.
const METADATA_FIELDS: [&str; 16] = [
    "name",
    "generateName",
    "namespace",
    "selfLink",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "labels",
    "annotations",
    "ownerReferences",
    "finalizers",
    "managedFields",
    "clusterName",
];

/// Checks a whole policy document.
pub(super) fn check(checker: &mut Checker<'_>) {
    checker.within("metadata", |checker| {
        for name in field_names(checker) {
            if name == "namespace" {
                checker.note(name, "is ignored; spec.selector.namespaces limits a policy");
            } else if !METADATA_FIELDS.contains(&name) {
                let hint = nearest(name, METADATA_FIELDS).unwrap_or_default();
                checker
                    .refuse(name, format!("is unknown; did you mean {hint}, or a field of spec?"));
            }
        }
    });
    checker.within("spec", |checker| {
        // A selector without a value is reported as missing.
        for field in GUARDED_FIELDS.into_iter().filter(|field| *field != "selector") {
            refuse_if_bare(field, checker);
        }
        checker.within("selector", |checker| {
            refuse_bare_fields(checker);
            for field in ["kubeDirector", "matchLabels", "nodeLabels"] {
                checker.within(field, refuse_bare_fields);
            }
        });
    });
}

fn field_names<'a>(checker: &Checker<'a>) -> Vec<&'a str> {
    match checker.written().map(|tree| &tree.shape) {
        Some(Shape::Map(fields)) => fields.iter().map(|(name, _)| name.as_str()).collect(),
        _ => Vec::new(),
    }
}

fn refuse_bare_fields(checker: &mut Checker<'_>) {
    for field in field_names(checker) {
        refuse_if_bare(field, checker);
    }
}

/// A template leaves a key bare when its variable is not set.
fn refuse_if_bare(field: &str, checker: &mut Checker<'_>) {
    if checker.written().and_then(|map| map.get(field)).is_some_and(|v| v.shape == Shape::Null) {
        checker.refuse(field, "has no value; give it one, or remove the key");
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        document,
        policy::{Kind, Object},
    };

    #[test]
    fn a_bare_key_that_would_widen_the_policy_is_an_error() {
        for (spec, field) in [
            ("selector: {namespaces: }", "selector.namespaces"),
            ("selector: {matchLabels: }", "selector.matchLabels"),
            ("selector: {matchExpressions: ~}", "selector.matchExpressions"),
            ("selector: {percent: null}", "selector.percent"),
            ("selector: {kubeDirector: }", "selector.kubeDirector"),
            ("selector: {kubeDirector: {role: }}", "selector.kubeDirector.role"),
            ("selector: {matchLabels: {app: }}", "selector.matchLabels.app"),
            ("mode: ", "mode"),
            ("transitionRules: ", "transitionRules"),
            ("immutable: ", "immutable"),
        ] {
            let expected = format!("spec.{field}: has no value; give it one, or remove the key");
            assert_eq!(Object::example(Kind::Policy, "p", spec).unwrap_err(), [expected]);
        }
        assert!(Object::example(Kind::Policy, "p", "container: , priority: ").is_ok());
    }

    #[test]
    fn an_empty_part_of_a_selector_is_noted() {
        for (selector, notes) in [
            (
                "{namespaces: []}",
                &["spec.selector.namespaces: is an empty list, so it matches nothing"][..],
            ),
            (
                "{matchLabels: {}}",
                &["spec.selector.matchLabels: is empty, so the policy selects every pod"],
            ),
            ("{matchLabels: {a: b}, matchExpressions: []}", &[]),
            ("{}", &[]),
        ] {
            let spec = format!("selector: {selector}");
            assert_eq!(Object::example(Kind::Policy, "p", &spec).unwrap().1, notes);
        }
    }

    #[test]
    fn a_field_that_has_slipped_into_the_metadata_is_an_error() {
        let text = "{apiVersion: cgwarden.io/v1alpha1, kind: CgroupPolicy,
            metadata: {name: p, labels: {}, mode: Audit}, spec: {selector: {}}}";
        let problems = Object::compile(&document::parse(text.as_bytes()).remove(0).unwrap());
        assert_eq!(problems.unwrap_err()[0].field.as_deref(), Some("metadata.mode"));
    }
}
