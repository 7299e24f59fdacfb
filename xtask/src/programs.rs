//! The agent, the plugin and the scenarios' program, built as static binaries.

use std::{path::PathBuf, process::Command, sync::OnceLock};

use anyhow::Result;

use crate::{
    arch::Arch,
    cargo,
    host::{self, Run, command},
    progress,
};

/// The packages of a release build. Another choice would give their dependencies other features.
pub const RELEASED: &str = "--package cgwarden --package kubectl-cgwarden --package cgwarden-tests";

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
    pub fn cargo(self, arch: Arch, arguments: &str) -> Result<Command> {
        let (subcommand, rest) = arguments.split_once(' ').unwrap_or((arguments, ""));
        let (profile, target) = (self.name(), arch.target());
        let mut cargo =
            command(&format!("cargo {subcommand} --locked --profile {profile} --target {target}"));
        arch.configure(&mut cargo)?;
        cargo.args(rest.split_whitespace());
        cargo.env("CARGO_TARGET_DIR", host::scratch(&arch.qualify("guest"))?);
        Ok(cargo)
    }
}

/// Builds `cgwarden`, `kubectl-cgwarden` and `cgwarden-tests` once for the whole task, and returns their folder.
pub fn build(arch: Arch, profile: Profile) -> Result<PathBuf> {
    static BUILT: [[OnceLock<PathBuf>; 2]; 2] = [const { [const { OnceLock::new() }; 2] }; 2];
    let built = &BUILT[arch as usize][profile as usize];
    if let Some(folder) = built.get() {
        return Ok(folder.clone());
    }
    let selection = match profile {
        // Selecting the whole workspace gives the dependencies the same features as in the unit
        // tests. Otherwise Cargo would compile many of them twice.
        Profile::Guest if arch == Arch::Amd64 => {
            "--workspace --bin cgwarden --bin kubectl-cgwarden --bin cgwarden-tests"
        }
        Profile::Guest | Profile::Release => RELEASED,
    };
    let title = format!("Build for {} with the {} profile", arch.name(), profile.name());
    let folder = progress::step(&title, || {
        cargo::run(&mut profile.cargo(arch, &format!("build {selection}"))?)?;
        let target = arch.qualify("guest");
        let output = host::scratch(&target)?.join(arch.target()).join(profile.name());
        if profile == Profile::Release {
            return Ok(output);
        }
        // A guest unpacks and hashes every byte under emulation, so it gets no symbols.
        let stripped = host::scratch(&format!("{target}/stripped"))?;
        for name in ["cgwarden", "kubectl-cgwarden", "cgwarden-tests"] {
            let (from, to) = (output.join(name), stripped.join(name));
            Command::new(arch.tool("strip")).arg("-o").args([to, from]).run()?;
        }
        Ok(stripped)
    })?;
    Ok(built.get_or_init(|| folder).clone())
}
