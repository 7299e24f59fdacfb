//! `cgwarden doctor`

mod finding;
mod kernel;
mod peers;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use cgwarden_client::render::{plain, table};

use self::finding::Finding;
use super::{
    client::AdminSocket,
    host::Host,
    output::{Output, Stdout, has_colour, print_json, print_text},
};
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
        let mut findings = kernel::examine(tree, &self.host);
        findings.extend(peers::examine(&self.host, &self.socket, is_node).await);
        if self.output.is_json() { print_json(&findings) } else { print(&findings) }?;
        let fails = findings.iter().any(|finding| finding.state == "fail");
        Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn print(findings: &[Finding]) -> io::Result<()> {
    let row =
        |finding: &Finding| [finding.check.clone(), finding.state.into(), finding.detail.clone()];
    print_text(&table(["CHECK", "STATE", "DETAIL"], findings.iter().map(row), has_colour()))?;
    let mut advised = findings.iter().filter_map(|finding| Some((&finding.check, finding.advice?)));
    advised.try_for_each(|(check, advice)| writeln!(Stdout, "\n{}: {advice}", plain(check)))
}
