//! The benchmark: the hook round trip on this machine, over a temporary folder, and the rest in a guest.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::{
    arch::Arch,
    cargo, conda, debian,
    guest::{Cgroup, Guest},
    host::{self, Run},
    job::Job,
    kernel::Kernel,
    node::Node,
    node_base,
    programs::{self, Profile},
    progress,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    Hooks,
    Kernel,
    /// What policies do for workloads. It only runs if it is named
    Outcomes,
    /// A pod's start on a Kubernetes node, with and without the agent. It only runs if it is named
    Pods,
    /// The controller with up to 5,000 simulated nodes. It only runs if it is named
    Scale,
}

pub fn run(only: Option<Part>, node: Option<Node>) -> Result<()> {
    let has_own_setting = matches!(only, Some(Part::Outcomes | Part::Scale));
    ensure!(!has_own_setting || node.is_none(), "that part does not run on a node");
    let (programs, folder) =
        (programs::build(Arch::Amd64, Profile::Release)?, host::scratch("bench")?);
    if only == Some(Part::Scale) {
        return progress::step("Benchmark of the controller", || scale(&programs));
    }
    if only == Some(Part::Pods) {
        let (node, job) = (node.unwrap_or(Node::Current), Job::PodStarts);
        return progress::step(&node.title(&job), || node.run(Profile::Release, &job));
    }
    if only == Some(Part::Outcomes) {
        let guest = Guest::new(Arch::Amd64, Kernel::V6_12, Cgroup::V2)?.with_memory(2048);
        progress::step(&guest.title(&Job::Outcomes), || {
            guest.run(Profile::Release, &Job::Outcomes)
        })?;
        host::announce(&format!("The chart is {}", folder.join("outcomes.svg").display()));
        return Ok(());
    }
    fs::copy(programs.join("cgwarden"), folder.join("cgwarden"))?;
    fs::copy(programs.join("cgwarden-tests"), folder.join("cgwarden-bench"))?;
    if only != Some(Part::Kernel) {
        progress::step("Benchmark of the hooks", || {
            Command::new(folder.join("cgwarden-bench")).arg("hooks").run()
        })?;
    }
    if only != Some(Part::Hooks) {
        let job = Job::Benchmark;
        if let Some(node) = node {
            progress::step(&node.title(&job), || node.run(Profile::Release, &job))?;
        } else {
            let guest = Guest::new(Arch::Amd64, Kernel::V6_12, Cgroup::V2)?.with_memory(2048);
            progress::step(&guest.title(&job), || guest.run(Profile::Release, &job))?;
        }
        host::announce(&format!("The chart is {}", folder.join("latency.svg").display()));
    }
    Ok(())
}

/// Runs the controller against an etcd and an API server of its own, on this machine's loopback interface.
fn scale(programs: &Path) -> Result<()> {
    let selection = format!("{} --package cgwarden-scale --bin cgwarden-scale", programs::RELEASED);
    cargo::run(&mut Profile::Release.cargo(Arch::Amd64, &format!("build {selection}"))?)?;
    let etcd = debian::download("etcd", ("trixie", Arch::Amd64), |suite| {
        Ok(suite.unpack("etcd-server")?.join("usr/bin/etcd"))
    })?;
    let api_server = conda::packages(&node_base::KUBERNETES)?.join("bin/kube-apiserver");
    Command::new(programs.join("cgwarden-scale")).args([etcd, api_server]).run()
}
