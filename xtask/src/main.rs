//! Builds, tests and demonstrates cgwarden. The agent only ever touches the cgroups of a throwaway guest.

mod bench;
mod conda;
mod debian;
mod dist;
mod ebpf;
mod fuzz;
mod generate;
mod guest;
mod host;
mod image;
mod node;
mod programs;
mod qemu;
mod suite;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::{
    guest::{Cgroup, Guest, Kernel},
    node::Node,
    programs::Profile,
};

/// Each task installs what it needs, with apt, cargo and micromamba.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a guest and show the agent at work
    Demo {
        /// On a whole Kubernetes node, with helm and kubectl
        #[arg(long)]
        cluster: bool,
    },
    /// Run the lints, the unit tests and the guest scenarios
    Test {
        /// Also run the slow scenarios, and every guest
        #[arg(long)]
        all: bool,
    },
    /// Run scenarios in one guest, or open a shell in it
    Vm {
        #[arg(long, value_enum, default_value = "6.12")]
        kernel: Kernel,
        #[arg(long, value_enum, default_value = "v2")]
        cgroup: Cgroup,
        /// Boot a Kubernetes node instead of a bare kernel
        #[arg(long, value_enum, conflicts_with_all = ["kernel", "cgroup"])]
        node: Option<Node>,
        /// Open a shell instead
        #[arg(long, conflicts_with_all = ["all", "test"])]
        shell: bool,
        /// Also run the slow scenarios
        #[arg(long)]
        all: bool,
        /// Only the scenarios whose name contains this
        test: Option<String>,
    },
    /// Measure the release binary beside baselines, and leave what a real node needs for that in target/bench
    Bench {
        /// Only this part
        #[arg(value_enum)]
        only: Option<bench::Part>,
        /// Use a Kubernetes node as the guest, with the agent connected to its API server
        #[arg(long, value_enum)]
        node: Option<Node>,
    },
    /// Fuzz the parsers of NRI frames, cgroup values, quantities and paths
    Fuzz {
        #[arg(default_value = "300")]
        seconds: u32,
    },
    /// Make the static binary, the chart package and the image archive in target/dist
    Dist,
    /// Make the CRD from the Rust types, and the plain manifests from the chart
    Generate,
    /// Compile the kernel programs to agent/bpf/observer.o
    BuildEbpf {
        /// Lint and compile them, and fail if the checked-in object is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    run(Task::parse()).map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(task: Task) -> Result<()> {
    std::env::set_current_dir(host::workspace())?;
    match task {
        Task::Demo { cluster: true } => Node::Current.run(Profile::Guest, &["demo"]),
        Task::Demo { .. } => Guest::new(Kernel::V6_12, Cgroup::V2)?
            .run(&guest::initramfs(Profile::Guest)?, &["demo"]),
        Task::Test { all } => suite::run(all),
        Task::Vm { node: Some(node), shell: true, .. } => node.run(Profile::Guest, &["shell"]),
        Task::Vm { node: Some(node), all, test, .. } => node.test(all, test.as_deref()),
        Task::Vm { kernel, cgroup, shell: true, .. } => {
            Guest::new(kernel, cgroup)?.run(&guest::initramfs(Profile::Guest)?, &["shell"])
        }
        Task::Vm { kernel, cgroup, all, test, .. } => Guest::new(kernel, cgroup)?.test(
            &guest::initramfs(Profile::Guest)?,
            all,
            test.as_deref(),
        ),
        Task::Bench { only, node } => bench::run(only, node),
        Task::Fuzz { seconds } => fuzz::run(seconds),
        Task::Dist => dist::build(Profile::Release)
            .map(|folder| host::step(&format!("Done: {}", folder.display()))),
        Task::Generate => generate::run(false),
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::BuildEbpf { check: false } => ebpf::update(),
    }
}
