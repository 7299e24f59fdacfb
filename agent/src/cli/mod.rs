//! The command line: a file for each subcommand.

mod check;
mod client;
mod crd;
mod events;
mod explain;
mod get;
mod output;
mod run;

use std::{io, process::ExitCode};

use clap::{Parser, Subcommand};

/// Keeps the cgroup settings of a Kubernetes node at their wanted values.
#[derive(Debug, Parser)]
#[command(name = "cgwarden", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the agent
    Run(Box<run::Run>),
    /// List the containers on this node, with their state
    Get(get::Get),
    /// Show each setting of a pod or container: wanted, actual, who asks for it, and why
    Explain(explain::Explain),
    /// Show the history: drift, OOM kills, changes and warnings
    Events(events::Events),
    /// Validate policy files; needs no agent and no root
    Check(check::Check),
    /// Print the definition of the custom resource, for kubectl apply
    Crd(crd::Crd),
}

/// Runs the command that this process was started with.
///
/// The result is 0 for success, 1 for a failure or a finding, and 2 for bad usage.
pub fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Run(command) => block_on(command.run()),
        Command::Get(command) => block_on(command.run()),
        Command::Explain(command) => block_on(command.run()),
        Command::Events(command) => block_on(command.run()),
        Command::Check(command) => command.run(),
        Command::Crd(command) => command.run(),
    };
    match result {
        Ok(code) => code,
        // The reader has all it wants, as in `cgwarden events | head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("cgwarden: {}", output::plain(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}
