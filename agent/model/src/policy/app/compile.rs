//! Validates a `KubeDirectorApp`, fills in its defaults, and extracts the minimums of its roles.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::schema;
use crate::{
    document::{Checker, Tree},
    policy::Amounts,
    setting::{Quantity, quote},
};

/// Each field of a role that an app can give a default for, with the name of that default.
const DEFAULTS: [(&str, &str); 5] = [
    ("imageRepoTag", "defaultImageRepoTag"),
    ("configPackage", "defaultConfigPackage"),
    ("persistDirs", "defaultPersistDirs"),
    ("eventList", "defaultEventList"),
    ("maxLogSizeDump", "defaultMaxLogSizeDump"),
];

/// A valid app.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct App {
    /// The spec with its defaults filled in, so that two specs with the same meaning are equal.
    pub spec: Value,
    /// The roles, by id.
    pub roles: BTreeMap<String, Role>,
}

/// The minimum resources of each member of a role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    /// The role's id.
    pub id: String,
    /// The minimum CPU and memory.
    pub minimums: Amounts,
    /// The minimums that a cgroup cannot enforce, such as `nvidia.com/gpu 1`.
    pub others: Vec<String>,
}

impl App {
    pub(in crate::policy) fn compile(tree: &Tree, checker: &mut Checker<'_>) -> Option<Self> {
        let given = checker.take("spec", tree.get("spec").ok_or("is required"))?;
        let mut spec = checker.conform("spec", given, schema::SPEC)?;
        fill_defaults(&mut spec);
        checker.within("spec", |checker| {
            check_references(&spec, checker);
            each(&spec, "roles", checker, check_role);
            each(&spec, "services", checker, |service, checker| {
                if service["endpoint"]["isDashboard"] == true
                    && service["endpoint"]["urlScheme"].is_null()
                {
                    checker.within("endpoint", |checker| {
                        checker.refuse("isDashboard", "needs a urlScheme")
                    });
                }
            });
        });
        let roles = items(&spec["roles"])
            .filter_map(Role::new)
            .map(|role| (role.id.clone(), role))
            .collect();
        Some(Self { spec, roles })
    }
}

impl Role {
    fn new(role: &Value) -> Option<Self> {
        let mut given: BTreeMap<_, _> =
            minimums(role).map(|(name, text)| (name.clone(), text.to_owned())).collect();
        let amounts = Amounts::new(&given);
        given.extend(
            role["minStorage"]["size"].as_str().map(|size| ("storage".into(), size.into())),
        );
        given.retain(|name, text| {
            name != "cpu"
                && name != "memory"
                && text.parse::<Quantity>().is_ok_and(|amount| amount.millis() > 0)
        });
        Some(Self {
            id: role["id"].as_str()?.into(),
            minimums: amounts,
            others: given.iter().map(|(name, text)| format!("{name} {text}")).collect(),
        })
    }
}

fn minimums(role: &Value) -> impl Iterator<Item = (&String, &str)> {
    let given = role["minResources"].as_object().into_iter().flatten();
    given.map(|(name, amount)| (name, amount.as_str().unwrap_or_default()))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Runs `check` on each item of a list, skipping the items that failed the schema.
fn each(
    parent: &Value,
    field: &str,
    checker: &mut Checker<'_>,
    check: impl Fn(&Value, &mut Checker<'_>),
) {
    for (index, item) in items(&parent[field]).enumerate().filter(|(_, item)| !item.is_null()) {
        checker.item(field, index, |checker| check(item, checker));
    }
}

/// Fills in the defaults. A role's own value wins even if it is empty, or null in the case of
/// `configPackage`. Lists are not merged.
fn fill_defaults(spec: &mut Value) {
    fn fill(object: Option<&mut Value>, field: &str, default: Value) {
        object.and_then(Value::as_object_mut).map(|object| object.entry(field).or_insert(default));
    }
    let take = |(field, name)| Some((field, spec.as_object_mut()?.remove(name)?));
    let mut defaults: Vec<_> = DEFAULTS.into_iter().filter_map(take).collect();
    defaults.extend([("configPackage", Value::Null), ("maxLogSizeDump", json!(256))]);
    fill(Some(spec), "systemdRequired", json!(false));
    for role in spec.get_mut("roles").and_then(Value::as_array_mut).into_iter().flatten() {
        for (field, default) in &defaults {
            fill(Some(role), field, default.clone());
        }
        for (part, flag) in [
            ("configPackage", "useNewSetupLayout"),
            ("containerSpec", "stdin"),
            ("containerSpec", "tty"),
            ("minStorage", "ephemeralModeSupported"),
        ] {
            fill(role.get_mut(part), flag, json!(false));
        }
    }
    for service in spec.get_mut("services").and_then(Value::as_array_mut).into_iter().flatten() {
        for flag in ["isDashboard", "hasAuthToken"] {
            fill(service.get_mut("endpoint"), flag, json!(false));
        }
    }
}

fn check_references(spec: &Value, checker: &mut Checker<'_>) {
    let roles = check_ids(spec, "roles", Some("id"), None, checker);
    let services = check_ids(spec, "services", Some("id"), None, checker);
    checker.within("config", |checker| {
        check_ids(&spec["config"], "selectedRoles", None, Some(&roles), checker);
        check_ids(&spec["config"], "roleServices", Some("roleID"), Some(&roles), checker);
        each(&spec["config"], "roleServices", checker, |entry, checker| {
            let listed = items(&entry["serviceIDs"])
                .enumerate()
                .filter_map(|(index, id)| Some((index, id.as_str()?)));
            for (index, id) in listed.filter(|(_, id)| !services.contains(id)) {
                checker.within("serviceIDs", |checker| {
                    checker.refuse(index, format!("no service has the id {}", quote(id)))
                });
            }
        });
    });
}

/// Collects the ids in a list, which are either its items or their field `key`. Each id must be
/// unique, and must be among the `defined` roles if those are given.
fn check_ids<'a>(
    parent: &'a Value,
    field: &str,
    key: Option<&str>,
    defined: Option<&BTreeSet<&str>>,
    checker: &mut Checker<'_>,
) -> BTreeSet<&'a str> {
    let mut ids = BTreeSet::new();
    for (index, item) in items(&parent[field]).enumerate() {
        let Some(id) = key.map_or(item, |key| &item[key]).as_str() else { continue };
        let message = match defined {
            _ if !ids.insert(id) => format!("{} is listed twice", quote(id)),
            Some(roles) if !roles.contains(id) => format!("no role has the id {}", quote(id)),
            _ => continue,
        };
        checker.within(field, |checker| checker.refuse(index, message));
    }
    ids
}

fn check_role(role: &Value, checker: &mut Checker<'_>) {
    if role["containerSpec"]["tty"] == true && role["containerSpec"]["stdin"] != true {
        checker.within("containerSpec", |checker| checker.refuse("tty", "needs stdin"));
    }
    if role["imageRepoTag"].is_null() {
        checker.refuse("imageRepoTag", "is required, since the app has no defaultImageRepoTag");
    }
    for (name, text) in minimums(role) {
        checker.within("minResources", |checker| checker.take(name, text.parse::<Quantity>()));
    }
}
