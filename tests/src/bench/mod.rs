//! The release binary beside baselines, interleaved in one run.
//!
//! `outcomes` only runs in a guest. `kernel` needs root and cgroup v2. `hooks` needs neither: a temporary folder stands in for the tree.

mod baselines;
mod chart;
mod denial;
mod fairness;
mod floods;
mod floor;
mod hooks;
mod kernel;
mod launch;
mod outcomes;
mod probe;
mod site;
pub mod table;

use std::{path::Path, process::ExitCode};

const USAGE: &str = "usage: cgwarden-bench hooks | cgwarden-bench kernel --on-this-machine

kernel loads eBPF, makes some 17,000 cgroups of its own and causes OOM kills in them.
Both need the cgwarden to measure in the same folder as this program.";

pub fn run(arguments: &[String]) -> ExitCode {
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        ["hooks"] => hooks::run(),
        ["kernel"] if Path::new(crate::init::MARKER).exists() => kernel::run(),
        ["outcomes"] if Path::new(crate::init::MARKER).exists() => outcomes::run(),
        ["kernel", "--on-this-machine"] => kernel::run(),
        ["floor", list] => floor::run(list),
        ["poller", list, milliseconds] => baselines::poll(list, milliseconds.parse().unwrap()),
        ["echo", socket] => baselines::echo(socket),
        ["flood", text, ref paths @ ..] => baselines::flood(text, paths),
        ["hog", procs] => baselines::hog(procs),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
