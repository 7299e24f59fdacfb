//! Renders the result of `rollout status`.

use cgwarden_proto::admin::{Rollout, RolloutsResponse};

use super::table;

/// Renders a table of the pods that are in a gated change or wait for one.
pub fn rollout_status(RolloutsResponse { scope, pods }: &RolloutsResponse, colour: bool) -> String {
    if pods.is_empty() {
        return "No gated change is under way on this node.\n".into();
    }
    let row = |Rollout { namespace, pod, policy, stage, rule, reason, .. }| {
        [
            format!("{namespace}/{pod}"),
            policy.unwrap_or_default(),
            stage,
            rule.unwrap_or_default(),
            reason.unwrap_or_default(),
        ]
    };
    let mut text =
        table(["POD", "POLICY", "STAGE", "RULE", "REASON"], pods.iter().cloned().map(row), colour);
    if scope == "node" {
        text.push_str("\nThere is no API server, so budgets hold on this node alone.\n");
    }
    text
}
