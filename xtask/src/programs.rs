//! The agent and the scenarios' program, built as static binaries.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::host::{self, Run, command};

pub const TARGET: &str = "x86_64-unknown-linux-gnu";

/// A Cargo profile of the root `Cargo.toml`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Quick to build, and fast enough for emulation.
    Guest,
    /// What users run.
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Guest => "guest",
            Self::Release => "release",
        }
    }

    /// A Cargo command for static binaries of this profile. All such commands share their artifacts.
    pub fn cargo(self, subcommand: &str) -> Result<Command> {
        let mut cargo = command(&format!(
            "cargo {subcommand} --locked --profile {} --target {TARGET}",
            self.name()
        ));
        cargo
            .env("CARGO_TARGET_DIR", host::scratch("guest")?)
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static");
        Ok(cargo)
    }
}

/// Builds the agent and the scenarios, and returns their folder.
pub fn build(profile: Profile) -> Result<PathBuf> {
    host::step(&format!("Building with the {} profile", profile.name()));
    let selection = match profile {
        // Selecting the whole workspace gives the dependencies the features that the unit tests need.
        Profile::Guest => "--workspace --bin cgwarden --bin cgwarden-tests",
        Profile::Release => "--package cgwarden --package cgwarden-tests",
    };
    profile.cargo("build")?.args(selection.split(' ')).run()?;
    Ok(host::scratch("guest")?.join(TARGET).join(profile.name()))
}
