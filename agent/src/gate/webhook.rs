//! Builds the request to a webhook, and interprets its replies.

use std::collections::BTreeMap;

use cgwarden_model::policy::transition::{Parameter, Poll, Stage, Webhook};
use hyper::Uri;
use serde::Deserialize;
use serde_json::{Value, json};

/// A webhook's reply to the first request or to a poll. The list is optional because Go encodes an
/// empty list as null.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "it is the wire format")]
pub struct Reply {
    success: bool,
    pub message: Option<String>,
    #[serde(alias = "passed")]
    finished_names: Option<Vec<String>>,
    poll: bool,
    r#async: bool,
    task_id: Option<String>,
    trace_id: Option<String>,
    finished: bool,
    pub stop: bool,
}

impl Reply {
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        let object: serde_json::Map<_, _> =
            serde_json::from_slice(body).map_err(|_| "the reply is not a JSON object")?;
        // The parser's error is dropped because it would quote the reply, which could come from any
        // service.
        serde_json::from_value(object.into())
            .map_err(|_| "a field of the reply has the wrong type".into())
    }

    pub fn passes(&self, pod: &str, is_poll: bool) -> bool {
        let passes_all =
            self.success && if is_poll { self.finished } else { !self.poll && !self.r#async };
        passes_all || self.finished_names.iter().flatten().any(|name| name == pod)
    }

    /// Returns the poll settings and the URL for the task that this reply started, if it started
    /// one.
    pub fn task<'a>(&self, webhook: &'a Webhook) -> Result<Option<(&'a Poll, Uri)>, String> {
        if !self.success || !self.poll && !self.r#async {
            return Ok(None);
        }
        let poll =
            webhook.poll.as_ref().ok_or("the reply asks to be polled, and the rule has no poll")?;
        let id = [&self.task_id, &self.trace_id].into_iter().flatten().find(|id| !id.is_empty());
        let key = poll.key.as_deref().unwrap_or(if self.poll { "task-id" } else { "trace-id" });
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query
            .append_pair(key, id.ok_or("the reply asks to be polled, and has no taskId")?)
            .finish();
        let url = &poll.endpoint.url;
        let joined = format!("{url}{}{query}", if url.query().is_some() { '&' } else { '?' });
        Ok(Some((poll, joined.parse().map_err(|_| "the task's id is too long")?)))
    }
}

/// Builds the body of a request. Each of `pods` is a Pod object that has at least a name.
pub fn request(
    trace_id: &str,
    rule: &str,
    stage: Stage,
    webhook: &Webhook,
    pods: &[Value],
) -> Value {
    let resource = |pod: &Value| {
        let mut resource =
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]});
        let parameters: BTreeMap<_, _> = webhook
            .parameters
            .iter()
            .map(|(key, parameter)| (key, value_of(parameter, pod)))
            .collect();
        if !parameters.is_empty() {
            resource["parameters"] = json!(parameters);
        }
        resource
    };
    json!({"traceId": trace_id, "ruleName": rule, "stage": stage, "resources": pods.iter().map(resource).collect::<Vec<_>>()})
}

fn value_of(parameter: &Parameter, pod: &Value) -> String {
    let path = match parameter {
        Parameter::Fixed(text) => return text.clone(),
        Parameter::Field(path) => path,
    };
    match path.iter().fold(pod, |value, name| &value[name]) {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Object(entries)
            if *path == ["metadata", "labels"] || *path == ["metadata", "annotations"] =>
        {
            let sorted: BTreeMap<_, _> = entries.iter().collect();
            sorted
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect::<Vec<_>>()
                .join("\n")
        }
        other => other.to_string(),
    }
}
