//! `cgwarden doctor`

mod kernel;
mod observers;
mod peers;

use std::process::ExitCode;

use cgwarden_client::{
    doctor::Finding,
    print::{has_colour, print_json, print_text},
    render,
};

use tokio::time::timeout;

use super::{client::AdminSocket, host::Host, output::Output};
use crate::cgroup::Tree;

#[derive(Debug, clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    host: Host,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let tree = Tree::open(self.host.cgroup_root.as_deref());
        let is_node = !tree.as_ref().is_ok_and(Tree::is_plain_folder);
        let in_use = timeout(peers::PATIENCE, observers::in_use(&self.socket)).await.ok().flatten();
        let mut findings = kernel::examine(tree, &self.host, in_use);
        findings.extend(peers::examine(&self.host, &self.socket, is_node).await);
        if self.output.is_json() {
            print_json(&findings)
        } else {
            print_text(&render::doctor(&findings, has_colour()))
        }?;
        let fails = findings.iter().any(Finding::is_failure);
        Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
