//! A `FlowSchema`, which assigns work to a priority level and divides it into flows.

use serde::Deserialize;

use super::Request;
use crate::{
    document::Checker,
    policy::{GROUP, manifest::Body},
    setting::Invalid,
};

const VERBS: [&str; 10] = [
    "get",
    "list",
    "create",
    "update",
    "delete",
    "deletecollection",
    "patch",
    "watch",
    "proxy",
    "*",
];

/// A valid `FlowSchema`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FlowSchema {
    /// The priority level that matching work goes to.
    #[serde(rename = "priorityLevelConfiguration")]
    pub level: Named,
    /// The order in which schemas are tried. The lowest number comes first.
    #[serde(default)]
    pub matching_precedence: u32,
    distinguisher_method: Option<Distinguisher>,
    #[serde(default)]
    rules: Vec<Rule>,
}

/// A reference to an object, user or group by name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    /// The name that is referred to.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Distinguisher {
    r#type: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Method {
    ByUser,
    ByNamespace,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Rule {
    subjects: Vec<Subject>,
    resource_rules: Vec<ResourceRule>,
    non_resource_rules: Vec<UrlRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Subject {
    kind: SubjectKind,
    user: Option<Named>,
    group: Option<Named>,
    service_account: Option<ServiceAccount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum SubjectKind {
    User,
    Group,
    ServiceAccount,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct ServiceAccount {
    namespace: String,
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ResourceRule {
    verbs: Vec<String>,
    api_groups: Vec<String>,
    resources: Vec<String>,
    namespaces: Vec<String>,
    cluster_scope: bool,
}

/// A rule for non-resource URLs. It is validated but never matches, because the agent's work has no
/// URL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct UrlRule {
    verbs: Vec<String>,
    #[serde(rename = "nonResourceURLs")]
    urls: Vec<String>,
}

impl FlowSchema {
    pub(in crate::policy) fn compile(name: &str, checker: &mut Checker<'_>) -> Option<Self> {
        let Body::<Self> { mut spec } = checker.read()?;
        checker.within("spec", |checker| {
            match spec.matching_precedence {
                0 => spec.matching_precedence = 1000,
                1 if name != "exempt" => {
                    checker.refuse("matchingPrecedence", "1 is only for the schema called exempt")
                }
                10_001.. => checker.refuse("matchingPrecedence", "must be from 1 to 10000"),
                _ => {}
            }
            each("rules", &spec.rules, checker, Rule::check);
        });
        Some(spec)
    }

    /// Returns whether any of the schema's rules matches the request.
    pub fn matches(&self, request: &Request<'_>) -> bool {
        self.rules.iter().any(|rule| {
            rule.subjects.iter().any(|subject| subject.matches(request))
                && rule.resource_rules.iter().any(|rule| rule.matches(request))
        })
    }

    /// Returns the text that distinguishes the request's flow from the schema's other flows.
    pub fn distinguisher(&self, request: &Request<'_>) -> String {
        match self.distinguisher_method.as_ref().map(|method| method.r#type) {
            Some(Method::ByUser) => request.user(),
            Some(Method::ByNamespace) => request.namespace.unwrap_or_default().into(),
            None => String::new(),
        }
    }
}

fn each<T>(
    field: &str,
    items: &[T],
    checker: &mut Checker<'_>,
    check: impl Fn(&T, &mut Checker<'_>),
) {
    for (index, item) in items.iter().enumerate() {
        checker.item(field, index, |checker| check(item, checker));
    }
}

impl Rule {
    fn check(&self, checker: &mut Checker<'_>) {
        if self.subjects.is_empty() {
            checker.refuse("subjects", "needs at least one");
        }
        if self.resource_rules.is_empty() && self.non_resource_rules.is_empty() {
            checker.refuse("resourceRules", "this or nonResourceRules needs at least one");
        }
        each(
            "subjects",
            &self.subjects,
            checker,
            |Subject { kind, user, group, service_account }, checker| {
                for (field, own, is_given) in [
                    ("user", SubjectKind::User, user.is_some()),
                    ("group", SubjectKind::Group, group.is_some()),
                    ("serviceAccount", SubjectKind::ServiceAccount, service_account.is_some()),
                ] {
                    if is_given != (own == *kind) {
                        checker.refuse(
                            field,
                            format!(
                                "is {} for the kind {kind:?}",
                                if is_given { "not" } else { "required" }
                            ),
                        );
                    }
                }
            },
        );
        each("resourceRules", &self.resource_rules, checker, |rule, checker| {
            check_verbs(&rule.verbs, checker);
            check_list("apiGroups", &rule.api_groups, checker);
            check_list("resources", &rule.resources, checker);
            if !rule.cluster_scope || !rule.namespaces.is_empty() {
                check_list("namespaces", &rule.namespaces, checker);
            }
        });
        each("nonResourceRules", &self.non_resource_rules, checker, |rule, checker| {
            check_verbs(&rule.verbs, checker);
            check_list("nonResourceURLs", &rule.urls, checker);
        });
    }
}

fn check_verbs(verbs: &[String], checker: &mut Checker<'_>) {
    check_list("verbs", verbs, checker);
    for verb in verbs.iter().filter(|verb| !VERBS.contains(&verb.as_str())) {
        checker.refuse("verbs", Invalid::new(verb, format!("one of {}", VERBS.join(", "))));
    }
}

fn check_list(field: &str, names: &[String], checker: &mut Checker<'_>) {
    match names {
        [] => checker.refuse(field, "needs at least one"),
        [_, _, ..] if names.iter().any(|name| name == "*") => {
            checker.refuse(field, "* must stand alone")
        }
        _ => {}
    }
}

impl Subject {
    fn matches(&self, request: &Request<'_>) -> bool {
        self.group.as_ref().is_some_and(|group| request.is_in(&group.name))
            || self
                .user
                .as_ref()
                .is_some_and(|user| user.name == "*" || user.name == request.user())
            || self.service_account.as_ref().is_some_and(|ServiceAccount { namespace, name }| {
                request.namespace == Some(namespace)
                    && request.service_account.is_some_and(|own| name == "*" || name == own)
            })
    }
}

impl ResourceRule {
    fn matches(&self, request: &Request<'_>) -> bool {
        let lists = |names: &[String], name: &str| {
            names.iter().any(|listed| listed == "*" || listed == name)
        };
        lists(&self.verbs, request.verb)
            && lists(&self.api_groups, GROUP)
            && lists(&self.resources, "cgroups")
            && request
                .namespace
                .map_or(self.cluster_scope, |namespace| lists(&self.namespaces, namespace))
    }
}
