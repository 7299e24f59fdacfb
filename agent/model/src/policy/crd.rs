//! Generates the `CustomResourceDefinition` of `CgroupPolicy` from the types that parse one.

use std::borrow::Cow;

use schemars::{
    JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema,
    transform::RecursiveTransform,
};
use serde_json::{Value, json};

use super::{
    slips::GUARDED_FIELDS,
    spec::{KIND, Spec, Text},
};

const KEEP_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// The API group of `CgroupPolicy`.
pub const GROUP: &str = "cgwarden.io";
/// The API version of `CgroupPolicy`, without its group.
pub const VERSION: &str = "v1alpha1";
/// The plural resource name of `CgroupPolicy`.
pub const PLURAL: &str = "cgrouppolicies";

impl JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true})
    }
}

/// Returns the `CustomResourceDefinition` as JSON.
pub fn definition() -> Value {
    let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{PLURAL}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": KIND, "plural": PLURAL, "singular": "cgrouppolicy", "shortNames": ["cgp"]},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    column("Priority", "integer", ".spec.priority"),
                    column("Mode", "string", ".spec.mode"),
                    column("Valid", "string", r#".status.conditions[?(@.type=="Valid")].status"#),
                    column("Age", "date", ".metadata.creationTimestamp"),
                    {
                        "name": "Message",
                        "type": "string",
                        "priority": 1,
                        "jsonPath": r#".status.conditions[?(@.type=="Valid")].message"#,
                    },
                ],
                "schema": {"openAPIV3Schema": {
                    "description": "A CgroupPolicy gives pods cgroup settings, which cgwarden keeps in force on every node.",
                    "type": "object",
                    "required": ["spec"],
                    KEEP_UNKNOWN: true,
                    "properties": {"spec": spec(), "status": status()},
                }},
            }],
        },
    })
}

/// Returns the schema of `spec`. Kubernetes accepts only structural schemas, which have no
/// references and cannot forbid unknown fields.
///
/// The API server would drop an unknown field or a null without a word, and so turn a misspelt
/// selector into one for every pod. It is told to keep them, so that the policy is invalid.
fn spec() -> Value {
    let tidy = |schema: &mut Schema| {
        for keyword in ["$schema", "title", "format", "default", "nullable"] {
            schema.remove(keyword);
        }
        if schema.get("additionalProperties") == Some(&json!(false)) {
            schema.remove("additionalProperties");
            schema.insert(KEEP_UNKNOWN.into(), json!(true));
        }
        // schemars describes an optional field that has no type of its own as "this or null". Keep
        // only the first choice.
        if let Some(Value::Array(mut choices)) = schema.remove("anyOf")
            && let Value::Object(first) = choices.swap_remove(0)
        {
            schema.ensure_object().extend(first);
        }
        // schemars gives each documented variant of an enum a schema of its own. Merge them into
        // the plain list of names that a structural schema needs.
        if let Some(Value::Array(variants)) = schema.remove("oneOf") {
            let names = variants.iter().filter_map(|variant| variant["enum"].as_array()).flatten();
            schema.insert("enum".into(), names.cloned().collect());
            schema.insert("type".into(), json!("string"));
        }
    };
    let mut settings = SchemaSettings::openapi3().with_transform(RecursiveTransform(tidy));
    settings.inline_subschemas = true;
    let mut spec = settings.into_generator().into_root_schema_for::<Spec>().to_value();
    // The API server stores these defaults, so that the printer columns can show them.
    spec["properties"]["priority"]["default"] = json!(0);
    spec["properties"]["priority"]["format"] = json!("int32");
    spec["properties"]["mode"]["default"] = json!("Enforce");
    for field in GUARDED_FIELDS {
        keep_nulls(&mut spec["properties"][field]);
    }
    // A selector without a value counts as missing, which the API server refuses by itself.
    spec["properties"]["selector"]["nullable"] = json!(false);
    spec
}

fn keep_nulls(schema: &mut Value) {
    schema["nullable"] = json!(true);
    if let Some(values) = schema.get_mut("additionalProperties") {
        keep_nulls(values);
    }
    let fields = schema.get_mut("properties").and_then(Value::as_object_mut);
    fields.into_iter().flat_map(|fields| fields.values_mut()).for_each(keep_nulls);
}

fn status() -> Value {
    let text = json!({"type": "string"});
    json!({
        "description": "What the agents make of this policy. One of them writes it, a few seconds after each change.",
        "type": "object",
        "properties": {
            "observedGeneration": {"description": "The generation that was checked.", "type": "integer"},
            "conditions": {
                "description": "Valid is False if the policy cannot be loaded. Its last good version then stays in force.",
                "type": "array",
                "x-kubernetes-list-type": "map",
                "x-kubernetes-list-map-keys": ["type"],
                "items": {
                    "type": "object",
                    "required": ["type", "status"],
                    "properties": {
                        "type": text,
                        "status": text,
                        "reason": text,
                        "message": text,
                        "observedGeneration": {"type": "integer"},
                        "lastTransitionTime": {"type": "string", "format": "date-time"},
                    },
                },
            },
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_enum_with_documented_variants_is_a_plain_list_of_names() {
        let spec = spec();
        let mode = &spec["properties"]["mode"];
        assert_eq!(
            (&mode["type"], &mode["enum"]),
            (&json!("string"), &json!(["Enforce", "Audit"]))
        );
        assert!(!spec.to_string().contains("oneOf"));
    }
}
