//! The benchmark: the hook round trip here, over a temporary folder, and the rest in a guest.

use std::{fs, process::Command};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    guest::{self, Cgroup, Guest, Kernel},
    host::{self, Run},
    node::Node,
    programs::{self, Profile},
};

const KERNEL: [&str; 2] = ["cgwarden-bench", "kernel"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    Hooks,
    Kernel,
}

pub fn run(only: Option<Part>, node: Option<Node>) -> Result<()> {
    let (programs, folder) = (programs::build(Profile::Release)?, host::scratch("bench")?);
    fs::copy(programs.join("cgwarden"), folder.join("cgwarden"))?;
    fs::copy(programs.join("cgwarden-tests"), folder.join("cgwarden-bench"))?;
    if only != Some(Part::Kernel) {
        Command::new(folder.join("cgwarden-bench")).arg("hooks").run()?;
    }
    if only != Some(Part::Hooks) {
        match node {
            Some(node) => node.run(Profile::Release, &KERNEL),
            None => Guest::new(Kernel::V6_12, Cgroup::V2)?
                .with_memory(2048)
                .run(&guest::initramfs(Profile::Release)?, &KERNEL),
        }?;
        host::step(&format!("The chart is {}", folder.join("latency.svg").display()));
    }
    Ok(())
}
