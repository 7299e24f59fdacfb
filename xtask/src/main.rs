//! Builds, tests and demonstrates cgwarden. The agent only ever runs in a throwaway guest.

mod debian;
mod ebpf;
mod guest;
mod host;
mod suite;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::guest::{Cgroup, Guest, Kernel};

/// Each task installs what it needs, with apt and cargo.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a guest and show the agent at work
    Demo,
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
        /// Open a shell instead
        #[arg(long, conflicts_with_all = ["all", "test"])]
        shell: bool,
        /// Also run the slow scenarios
        #[arg(long)]
        all: bool,
        /// Only the scenarios whose name contains this
        test: Option<String>,
    },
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
        Task::Demo => Guest::new(Kernel::V6_12, Cgroup::V2)?.run(&guest::initramfs()?, &["demo"]),
        Task::Test { all } => suite::run(all),
        Task::Vm { kernel, cgroup, shell: true, .. } => {
            Guest::new(kernel, cgroup)?.shell(&guest::initramfs()?)
        }
        Task::Vm { kernel, cgroup, all, test, .. } => {
            Guest::new(kernel, cgroup)?.test(&guest::initramfs()?, all, test.as_deref())
        }
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::BuildEbpf { check: false } => ebpf::update(),
    }
}
