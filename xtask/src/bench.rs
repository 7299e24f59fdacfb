//! The benchmark: the hook round trip on this machine, over a temporary folder, and the rest in a guest.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::{
    guest::{Cgroup, Guest, Kernel},
    host::{self, Run},
    job::Job,
    node::Node,
    programs::{self, Profile},
    progress,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    Hooks,
    Kernel,
    /// What policies do for workloads. It only runs if it is named
    Outcomes,
}

pub fn run(only: Option<Part>, node: Option<Node>) -> Result<()> {
    ensure!(only != Some(Part::Outcomes) || node.is_none(), "the outcomes do not run on a node");
    let (programs, folder) = (programs::build(Profile::Release)?, host::scratch("bench")?);
    if only == Some(Part::Outcomes) {
        let guest = Guest::new(Kernel::V6_12, Cgroup::V2)?.with_memory(2048);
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
            let guest = Guest::new(Kernel::V6_12, Cgroup::V2)?.with_memory(2048);
            progress::step(&guest.title(&job), || guest.run(Profile::Release, &job))?;
        }
        host::announce(&format!("The chart is {}", folder.join("latency.svg").display()));
    }
    Ok(())
}
