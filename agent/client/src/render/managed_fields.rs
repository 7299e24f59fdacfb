//! Renders the JSON form of `explain`, which adds `managedFields` to the agent's response.

use std::collections::BTreeMap;

use cgwarden_model::policy::{GROUP, VERSION};
use cgwarden_proto::admin::{Claim, ExplainResponse, Setting};
use serde::Serialize;
use serde_json::{Value, json};

/// The output of `cgwarden explain -o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explained<'a> {
    #[serde(flatten)]
    response: &'a ExplainResponse,
    managed_fields: Vec<Value>,
}

impl<'a> Explained<'a> {
    /// Works out the managed fields of a response.
    pub fn new(response: &'a ExplainResponse) -> Self {
        Self { response, managed_fields: managed_fields(&response.settings) }
    }
}

/// Lists which manager owns which setting, in the form of a Kubernetes object's
/// `metadata.managedFields`.
fn managed_fields(settings: &[Setting]) -> Vec<Value> {
    let mut managers: BTreeMap<_, (Option<&String>, Value)> = BTreeMap::new();
    for Setting { container, file, device, claims, .. } in settings {
        for Claim { manager, operation, time, .. } in claims.iter().filter(|claim| claim.owner) {
            let (newest, fields) = managers.entry((operation, manager)).or_default();
            *newest = time.as_ref().max(*newest);
            let cgroup = match container {
                Some(name) => &mut fields["f:containers"][format!("k:{}", json!({"name": name}))],
                None => &mut fields["f:pod"],
            };
            let leaf = &mut cgroup[format!("f:{file}")];
            match device {
                Some(device) => leaf[format!("k:{}", json!({"device": device}))] = json!({}),
                None => *leaf = json!({}),
            }
        }
    }
    let mut entries: Vec<_> = managers.into_iter().collect();
    entries.sort_by_key(|((operation, manager), (time, _))| (*operation, *time, *manager));
    let entry = |((operation, manager), (time, fields))| {
        json!({
            "manager": manager,
            "operation": operation,
            "apiVersion": format!("{GROUP}/{VERSION}"),
            "time": time,
            "fieldsType": "FieldsV1",
            "fieldsV1": fields,
        })
    };
    entries.into_iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_is_listed_with_its_container_file_and_device() {
        let claim = |manager: &str, owner| Claim {
            manager: manager.into(),
            operation: "Apply".into(),
            owner,
            ..Default::default()
        };
        let entries = managed_fields(&[Setting {
            container: Some("app".into()),
            file: "io.max".into(),
            device: Some("8:0".into()),
            claims: vec![claim("operator", true), claim("policy/web", false)],
            ..Default::default()
        }]);
        let [entry] = &entries[..] else { panic!("{entries:?}") };
        assert_eq!(entry["manager"], "operator");
        assert_eq!(
            entry["fieldsV1"],
            json!({"f:containers": {r#"k:{"name":"app"}"#: {"f:io.max": {r#"k:{"device":"8:0"}"#: {}}}}})
        );
    }
}
