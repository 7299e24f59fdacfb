//! Black-box scenarios that drive the agent's binary on a real kernel.
//!
//! This one program is the guest's init, its test runner, and every helper process. It refuses to
//! run anywhere but in a guest, unless it is called `cgwarden-bench`: start it with `cargo xtask vm`.
#![expect(clippy::unwrap_used, reason = "a scenario fails by panicking")]

mod bench;
mod demo;
mod harness;
mod heartbeat;
mod helpers;
mod init;
mod node;
mod scenarios;

use std::{env, path::Path, process::ExitCode};

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().collect();
    let role = Path::new(&arguments[0]).file_name().unwrap().to_str().unwrap();
    match role {
        "init" if std::process::id() == 1 => init::run(&arguments[1..]),
        "cgwarden-bench" => return bench::run(&arguments[1..]),
        _ if !Path::new(init::MARKER).exists() => {
            eprintln!("this only runs in a guest; use `cargo xtask vm`");
            return ExitCode::FAILURE;
        }
        "test" => return scenarios::run(),
        "demo" => demo::run(),
        "node" => node::run(&arguments[1..]),
        "workload" => helpers::workload(),
        "hog" => helpers::hog(&arguments[1]),
        "tuner" => helpers::tuner(&arguments[1..]),
        "confine" => helpers::confine(&arguments[1..]),
        _ => panic!("no role is called {role}"),
    }
    ExitCode::SUCCESS
}
