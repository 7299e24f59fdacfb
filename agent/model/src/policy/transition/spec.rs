//! The fields of a `PodTransitionRule`, as Kuperator's definition or its manual spells them.

use serde::{Deserialize, de::IgnoredAny};

use crate::policy::{FailurePolicy, LabelSelector};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub selector: LabelSelector,
    #[serde(default)]
    pub rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rule {
    pub name: String,
    #[serde(default)]
    pub disabled: bool,
    pub stage: Option<String>,
    #[serde(default)]
    pub conditions: Vec<String>,
    pub filter: Option<Filter>,
    pub available_policy: Option<Availability>,
    pub label_check: Option<LabelCheck>,
    pub webhook: Option<Webhook>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Filter {
    pub label_selector: Option<LabelSelector>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Availability {
    pub max_unavailable_value: Option<String>,
    pub min_available_value: Option<String>,
    pub max_unavailable: Option<Nested>,
    pub min_available: Option<Nested>,
    pub max_unavailable_policy: Option<IgnoredAny>,
    pub min_available_policy: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nested {
    pub value: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LabelCheck {
    #[serde(alias = "requirs")]
    pub requires: LabelSelector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Webhook {
    pub client_config: ClientConfig,
    pub failure_policy: Option<FailurePolicy>,
    #[serde(default)]
    pub parameters: Vec<Parameter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClientConfig {
    pub url: String,
    pub ca_bundle: Option<String>,
    pub interval_seconds: Option<u32>,
    pub poll: Option<Poll>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Poll {
    pub url: String,
    pub ca_bundle: Option<String>,
    pub raw_query_key: Option<String>,
    pub interval_seconds: Option<u32>,
    pub timeout_seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Parameter {
    pub key: String,
    #[serde(default)]
    pub value: String,
    pub value_from: Option<Source>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Source {
    pub field_ref: Option<FieldRef>,
    #[serde(rename = "type", default)]
    _kind: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FieldRef {
    pub field_path: String,
    #[serde(rename = "apiVersion", default)]
    _api_version: IgnoredAny,
}
