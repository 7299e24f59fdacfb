//! `cgwarden rollout status`

use std::{
    io::{self, Write},
    process::ExitCode,
};

use cgwarden_proto::admin::{Rollout as Waiting, RolloutsRequest, RolloutsResponse};

use super::{
    client::{AdminSocket, refusal},
    output::{Output, Stdout, print_json, print_table},
};

#[derive(Debug, clap::Subcommand)]
pub enum Rollout {
    /// Show which pods on this node wait on which rule, and why; exits with 1 while any does
    Status {
        /// Only this policy's changes
        policy: Option<String>,
        #[command(flatten)]
        socket: AdminSocket,
        #[command(flatten)]
        output: Output,
    },
}

impl Rollout {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Status { policy, socket, output } = self;
        let mut response = socket
            .connect()
            .await?
            .rollouts(RolloutsRequest {})
            .await
            .map_err(refusal)?
            .into_inner();
        let policy = policy.as_deref().map(|name| name.trim_start_matches("policy/"));
        response.pods.retain(|pod| policy.is_none() || pod.policy.as_deref() == policy);
        let code = if response.pods.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        if output.is_json() { print_json(&response) } else { print(response) }?;
        Ok(code)
    }
}

fn print(RolloutsResponse { scope, pods }: RolloutsResponse) -> io::Result<()> {
    if pods.is_empty() {
        return writeln!(Stdout, "No gated change is under way on this node.");
    }
    let row = |Waiting { namespace, pod, policy, stage, rule, reason, .. }| {
        [
            format!("{namespace}/{pod}"),
            policy.unwrap_or_default(),
            stage,
            rule.unwrap_or_default(),
            reason.unwrap_or_default(),
        ]
    };
    print_table(["POD", "POLICY", "STAGE", "RULE", "REASON"], pods.into_iter().map(row))?;
    if scope == "node" {
        writeln!(Stdout, "\nThere is no API server, so budgets hold on this node alone.")?;
    }
    Ok(())
}
