//! Builds, tests and demonstrates cgwarden. The agent only ever touches the cgroups of a throwaway guest.

mod arch;
mod bench;
mod cargo;
mod chart;
mod conda;
mod console;
mod debian;
mod dist;
mod ebpf;
mod fuzz;
mod generate;
mod guest;
mod host;
mod image;
mod job;
mod kernel;
mod node;
mod node_base;
mod programs;
mod progress;
mod qemu;
mod released;
mod resume;
mod runner;
mod rust_sources;
mod suite;
mod table;
mod watchdog;

use std::{process::ExitCode, thread};

use anyhow::Result;
use clap::Parser;

use crate::{
    arch::Arch,
    guest::{Cgroup, Guest},
    job::Job,
    kernel::Kernel,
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
        /// Also run the slow scenarios and every guest, and resume a run that failed or was interrupted
        #[arg(long)]
        all: bool,
    },
    /// Run scenarios in one guest, or open a shell in it
    Vm {
        #[arg(long, value_enum, default_value = "amd64")]
        arch: Arch,
        #[arg(long, value_enum, default_value = "6.12")]
        kernel: Kernel,
        #[arg(long, value_enum, default_value = "v2")]
        cgroup: Cgroup,
        /// Boot a Kubernetes node instead of a bare kernel
        #[arg(long, value_enum, conflicts_with_all = ["arch", "kernel", "cgroup"])]
        node: Option<Node>,
        /// Open a shell instead
        #[arg(long, conflicts_with_all = ["all", "test"])]
        shell: bool,
        /// Also run the slow scenarios
        #[arg(long)]
        all: bool,
        /// Use the release profile instead of the guest profile
        #[arg(long)]
        release: bool,
        /// Only the scenarios whose name contains this. It may be several words, of which one has to match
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
    /// Make the static binaries, the chart package, the image archive and the krew manifest in target/dist
    Dist {
        /// Only for this architecture, instead of for both
        #[arg(long, value_enum)]
        arch: Option<Arch>,
    },
    /// Make the CRDs from the Rust types, and the plain manifests from the chart
    Generate,
    /// Compile the kernel programs to agent/bpf/observer.o
    BuildEbpf {
        /// Lint and compile them, and fail if the checked-in object is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let task = Task::parse();
    match progress::task(|| run(task)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("\nxtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    std::env::set_current_dir(host::workspace())?;
    match task {
        Task::Demo { cluster: true } => on_node(Node::Current, Profile::Guest, &Job::Demo),
        Task::Demo { .. } => on_kernel(
            Guest::new(Arch::Amd64, Kernel::V6_12, Cgroup::V2)?,
            Profile::Guest,
            &Job::Demo,
        ),
        Task::Test { all } => suite::run(all),
        Task::Vm { arch, kernel, cgroup, node, shell, all, release, test } => {
            let profile = if release { Profile::Release } else { Profile::Guest };
            let job = if shell { Job::Shell } else { Job::Scenarios { slow: all, filter: test } };
            match node {
                Some(node) => on_node(node, profile, &job),
                None => on_kernel(Guest::new(arch, kernel, cgroup)?, profile, &job),
            }
        }
        Task::Bench { only, node } => bench::run(only, node),
        Task::Fuzz { seconds } => progress::step("Fuzz the parsers", || fuzz::run(seconds)),
        Task::Dist { arch } => {
            let architectures = arch.map_or(Arch::ALL.into(), |arch| vec![arch]);
            for arch in &architectures {
                programs::build(*arch, Profile::Release)?;
            }
            let folder = progress::step("Pack the chart and the image", || {
                dist::build(&architectures, Profile::Release)
            })?;
            host::announce(&format!("The files are in {}", folder.display()));
            Ok(())
        }
        Task::Generate => {
            progress::step("Generate the CRDs and the manifests", || generate::run(false))
        }
        Task::BuildEbpf { check: true } => progress::step("Check the kernel programs", ebpf::check),
        Task::BuildEbpf { .. } => progress::step("Build the kernel programs", ebpf::update),
    }
}

fn on_kernel(guest: Guest, profile: Profile, job: &Job) -> Result<()> {
    build_while_fetching(guest.arch, profile, || guest.fetch())?;
    progress::step(&guest.title(job), || guest.run(profile, job))
}

fn on_node(node: Node, profile: Profile, job: &Job) -> Result<()> {
    build_while_fetching(Arch::Amd64, profile, node::fetch)?;
    progress::step(&node.title(job), || node.run(profile, job))
}

fn build_while_fetching(
    arch: Arch,
    profile: Profile,
    fetch: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let fetching = scope.spawn(|| progress::step("Fetch what the guest needs", fetch));
        programs::build(arch, profile)?;
        fetching.join().expect("fetching does not panic")
    })
}
