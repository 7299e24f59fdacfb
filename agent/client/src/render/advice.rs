//! The result of `advise`, as data and as text.

use std::fmt::Write;

use cgwarden_proto::admin::AdviseResponse;
use serde::Serialize;
use serde_json::{Value, json};

use super::text::plain;

/// The output of `cgwarden advise -o json`. It is also a Kubernetes `List` of the policies, so that
/// `kubectl apply`, `cgwarden check` and `cgwarden diff` take it as it is.
#[derive(Debug, Serialize)]
pub struct Advice {
    #[serde(rename = "apiVersion")]
    api_version: &'static str,
    kind: &'static str,
    containers: u64,
    findings: Vec<Finding>,
    notes: Vec<String>,
    /// Each policy once, although every pod of a workload can have the same finding.
    items: Vec<Value>,
}

#[derive(Debug, Serialize)]
struct Finding {
    namespace: String,
    pod: String,
    container: String,
    kind: String,
    summary: String,
    evidence: Vec<String>,
    policy: Option<Value>,
    pod_patch: Option<Value>,
}

impl Advice {
    /// Parses the policies and patches in an agent's response.
    pub fn new(response: AdviseResponse) -> serde_json::Result<Self> {
        let AdviseResponse { findings: given, notes, containers } = response;
        let parse = |json: Option<String>| json.as_deref().map(serde_json::from_str).transpose();
        let (mut findings, mut items) = (Vec::new(), Vec::new());
        for finding in given {
            findings.push(Finding {
                namespace: finding.namespace,
                pod: finding.pod,
                container: finding.container,
                kind: finding.kind,
                summary: finding.summary,
                evidence: finding.evidence,
                policy: parse(finding.policy)?.map(|policy| add_policy(&mut items, policy)),
                pod_patch: parse(finding.pod_patch)?,
            });
        }
        Ok(Self { api_version: "v1", kind: "List", containers, findings, notes, items })
    }
}

/// Adds a policy unless it is there already. One that only has the name of another gets a number.
fn add_policy(items: &mut Vec<Value>, mut policy: Value) -> Value {
    let name = policy["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    for number in 2.. {
        match items.iter().find(|item| item["metadata"] == policy["metadata"]) {
            Some(same) if *same == policy => break,
            Some(_) => policy["metadata"] = json!({"name": format!("{name}-{number}")}),
            None => items.push(policy.clone()),
        }
    }
    policy
}

/// Renders each finding with its evidence and its remedy, and then the notes.
pub fn advice(Advice { containers, findings, notes, .. }: &Advice) -> String {
    let mut paragraphs: Vec<_> = findings.iter().map(finding).collect();
    if findings.is_empty() {
        let plural = if *containers == 1 { "" } else { "s" };
        paragraphs.push(format!("Nothing was found in {containers} container{plural}.\n"));
    }
    paragraphs.extend(notes.iter().map(|note| format!("Note: {}\n", plain(note))));
    paragraphs.join("\n")
}

fn finding(
    Finding { namespace, pod, container, kind, summary, evidence, policy, pod_patch }: &Finding,
) -> String {
    let name = format!("{namespace}/{pod}/{container}");
    let mut lines = vec![format!("{}: {kind}", name.trim_end_matches('/')), format!("  {summary}")];
    lines.extend(evidence.iter().map(|fact| format!("  - {fact}")));
    if let Some(policy) = policy {
        lines.push("  Apply this policy:".into());
        let yaml = serde_saphyr::to_string(policy).unwrap_or_else(|_| policy.to_string());
        lines.extend(yaml.lines().map(|line| format!("    {line}")));
    }
    if let Some(patch) = pod_patch {
        lines.push("  Resize the pod, and make the same change in its template:".into());
        let words = [namespace.clone(), pod.clone(), patch.to_string()];
        let [namespace, pod, patch] = words.map(|word| shell_quote(&word));
        lines.push(format!("    kubectl patch --namespace {namespace} pod {pod} --subresource resize --patch {patch}"));
    }
    lines.iter().fold(String::new(), |mut text, line| {
        // Writing to a string cannot fail.
        let _ = writeln!(text, "{}", plain(line));
        text
    })
}

fn shell_quote(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| "''".into(), Into::into)
}

#[cfg(test)]
mod tests {
    use cgwarden_proto::admin;

    use super::*;

    #[test]
    fn a_policy_is_listed_once_and_no_two_share_a_name() {
        let with = |priority: u8| admin::Finding {
            policy: Some(
                json!({"metadata": {"name": "web"}, "spec": {"priority": priority}}).to_string(),
            ),
            ..Default::default()
        };
        let findings = vec![with(1), with(1), with(2), with(2)];
        let advice = Advice::new(AdviseResponse { findings, ..Default::default() }).unwrap();
        let names: Vec<_> = advice.items.iter().map(|item| &item["metadata"]["name"]).collect();
        assert_eq!(names, ["web", "web-2"]);
    }

    #[test]
    fn a_name_stays_one_word_of_the_command() {
        let finding = admin::Finding {
            namespace: "shop".into(),
            pod: "a; reboot\x1b".into(),
            pod_patch: Some("{}".into()),
            ..Default::default()
        };
        let text = advice(
            &Advice::new(AdviseResponse { findings: vec![finding], ..Default::default() }).unwrap(),
        );
        assert!(text.contains(r"pod 'a; reboot\u{1b}' --subresource"), "{text}");
    }
}
