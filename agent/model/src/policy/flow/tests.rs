use super::*;
use crate::policy::{Kind, Object};

const REPAIR: Request<'_> = Request {
    class: Class::Repair,
    verb: "update",
    namespace: Some("shop"),
    service_account: Some("web"),
};
const LIST: Request<'_> =
    Request { class: Class::Admin, verb: "list", namespace: None, service_account: None };

#[test]
fn a_rule_needs_a_subject_a_verb_and_a_namespace() {
    let anything =
        "verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['*'], clusterScope: true";
    let everyone = "kind: Group, group: {name: 'system:authenticated'}";
    for (subject, rule, expected) in [
        (everyone, anything, [true, true]),
        ("kind: Group, group: {name: 'cgwarden:admin'}", anything, [false, true]),
        ("kind: Group, group: {name: 'system:serviceaccounts:shop'}", anything, [true, false]),
        ("kind: Group, group: {name: 'system:serviceaccounts:sho'}", anything, [false, false]),
        ("kind: User, user: {name: 'system:serviceaccount:shop:web'}", anything, [true, false]),
        ("kind: User, user: {name: root}", anything, [false, true]),
        (
            "kind: ServiceAccount, serviceAccount: {namespace: shop, name: '*'}",
            anything,
            [true, false],
        ),
        (
            "kind: ServiceAccount, serviceAccount: {namespace: shop, name: db}",
            anything,
            [false, false],
        ),
        (
            everyone,
            "verbs: ['*'], apiGroups: [cgwarden.io], resources: [cgroups], namespaces: ['*']",
            [true, false],
        ),
        (
            everyone,
            "verbs: [list], apiGroups: ['*'], resources: ['*'], namespaces: [shop], clusterScope: true",
            [false, true],
        ),
        (
            everyone,
            "verbs: ['*'], apiGroups: [''], resources: [pods], namespaces: ['*'], clusterScope: true",
            [false, false],
        ),
    ] {
        let spec = format!(
            "priorityLevelConfiguration: {{name: l}}, rules: [{{subjects: [{{{subject}}}], resourceRules: [{{{rule}}}]}}]"
        );
        let Ok((Object::Schema(schema), _)) = Object::example(Kind::Schema, "s", &spec) else {
            panic!("{spec}")
        };
        assert_eq!([REPAIR, LIST].map(|request| schema.matches(&request)), expected, "{spec}");
        assert_eq!(schema.matching_precedence, 1000);
    }
}

#[test]
fn a_level_has_the_usual_defaults_and_takes_shares_under_either_name() {
    let level = |shares: &str| match Object::example(
        Kind::Level,
        "l",
        &format!(
            "type: Limited, limited: {{{shares} limitResponse: {{type: Queue, queuing: {{}}}}}}"
        ),
    ) {
        Ok((Object::Level(level), _)) => *level,
        other => panic!("{other:?}"),
    };
    let queuing = Some(Queuing { queues: 64, hand_size: 8, queue_length_limit: 50 });
    assert_eq!(
        level(""),
        PriorityLevel {
            shares: 30,
            lendable_percent: 0,
            limits: Some(Limits { borrowing_percent: None, queuing })
        }
    );
    assert_eq!(
        [
            level("assuredConcurrencyShares: 7,").shares,
            level("nominalConcurrencyShares: '7',").shares
        ],
        [7, 7]
    );
}

#[test]
fn what_the_api_server_refuses_is_refused() {
    let queuing = |fields| {
        format!("type: Limited, limited: {{limitResponse: {{type: Queue, queuing: {{{fields}}}}}}}")
    };
    let rule = |fields| format!("priorityLevelConfiguration: {{name: l}}, rules: [{{{fields}}}]");
    for (kind, spec, causes) in [
        (Kind::Level, "type: Exempt".into(), &["called exempt"][..]),
        (
            Kind::Level,
            "type: Limited, limited: {lendablePercent: 101}".into(),
            &["0 to 100", "limitResponse: is required"],
        ),
        (
            Kind::Level,
            "type: Limited, limited: {limitResponse: {type: Reject, queuing: {}}}".into(),
            &["not for the type Reject"],
        ),
        (Kind::Level, queuing("queues: 4"), &["not be above queues"]),
        (Kind::Level, queuing("queues: 1024, handSize: 7"), &["60 bits"]),
        (
            Kind::Schema,
            "priorityLevelConfiguration: {name: l}, matchingPrecedence: 1".into(),
            &["only for"],
        ),
        (Kind::Schema, rule(""), &["subjects: needs", "nonResourceRules needs"]),
        (
            Kind::Schema,
            rule(
                "subjects: [{kind: User, group: {name: a}}], resourceRules: [{verbs: [repair], apiGroups: ['*', a], resources: ['*']}]",
            ),
            &[
                "user: is required",
                "group: is not",
                "\"repair\"",
                "stand alone",
                "namespaces: needs",
            ],
        ),
    ] {
        let problems = Object::example(kind, "x", &spec).unwrap_err();
        assert!(
            problems.len() == causes.len()
                && problems.iter().zip(causes).all(|(found, cause)| found.contains(cause)),
            "{problems:#?}"
        );
    }
}
