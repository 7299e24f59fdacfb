//! Runs Cargo, and turns its progress bar into the detail of the current step.

use std::{
    env,
    io::{BufReader, Read},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::progress;

/// Cargo starts its routine status lines with these words.
const ROUTINE: [&str; 5] = ["Compiling", "Checking", "Downloading", "Downloaded", "Finished"];

/// Runs a Cargo command. Warnings, errors and the output of tests are shown as they come.
pub fn run(cargo: &mut Command) -> Result<()> {
    // `cargo run` describes xtask's own package in these variables. ring's build script watches them,
    // so they would make Cargo rebuild ring and all that depends on it after a build by hand.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo.envs([
        ("CARGO_TERM_PROGRESS_WHEN", "always"),
        ("CARGO_TERM_PROGRESS_WIDTH", "120"),
        ("CARGO_TERM_PROGRESS_TERM_INTEGRATION", "false"),
        ("CARGO_TERM_COLOR", "never"),
    ]);
    let mut running =
        cargo.stderr(Stdio::piped()).spawn().with_context(|| format!("cannot run {cargo:?}"))?;
    let mut line = Vec::new();
    for byte in BufReader::new(running.stderr.take().context("Cargo has no output")?).bytes() {
        // Cargo ends each drawing of its bar with a carriage return.
        match byte? {
            end @ (b'\r' | b'\n') => {
                show(&String::from_utf8_lossy(&line), end == b'\n');
                line.clear();
            }
            other => line.push(other),
        }
    }
    progress::detail("");
    let status = running.wait()?;
    let arguments: Vec<_> = cargo.get_args().map(|argument| argument.to_string_lossy()).collect();
    ensure!(status.success(), "`cargo {}` ended with {status}", arguments.join(" "));
    Ok(())
}

fn show(line: &str, is_whole: bool) {
    // Cargo erases its bar with this sequence before it prints a message.
    let line = line.trim_start_matches("\x1b[K");
    let first_word = line.split_whitespace().next().unwrap_or_default();
    if let Some(detail) = describe_bar(line) {
        progress::detail(&detail);
    } else if first_word == "Finished" {
        progress::detail("");
    } else if is_whole && !ROUTINE.contains(&first_word) {
        eprintln!("{line}");
    }
}

/// Cargo counts units of work: a crate is one, and its build script is two more.
fn describe_bar(line: &str) -> Option<String> {
    let (_bar, rest) = line.trim().strip_prefix("Building [")?.split_once("] ")?;
    let (counts, crates) = rest.split_once(": ")?;
    let (done, all) = counts.trim().split_once('/')?;
    Some(format!("{done} of {all} units built, now {crates}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bar_counts_as_progress() {
        assert_eq!(
            describe_bar("    Building [=====>      ] 143/412: tokio, ring(build)     ").unwrap(),
            "143 of 412 units built, now tokio, ring(build)"
        );
        assert_eq!(describe_bar("error[E0308]: mismatched types"), None);
    }
}
