//! The processor architectures that cgwarden runs on. The tasks themselves run on x86-64.

use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    host::{self, Run, command},
    rust_sources,
};

/// Debian, Kubernetes and container images all use these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    #[value(alias = "x86-64", alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Returns Rust's name for the target.
    pub fn target(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64-unknown-linux-gnu",
            Self::Arm64 => "aarch64-unknown-linux-gnu",
        }
    }

    /// Returns the name of a file or folder that exists for each architecture. That of amd64 has no suffix.
    pub fn qualify(self, name: &str) -> String {
        match self {
            Self::Amd64 => name.into(),
            Self::Arm64 => format!("{name}-arm64"),
        }
    }

    /// Returns the name of one of the binutils for this architecture.
    pub fn tool(self, name: &str) -> String {
        match self {
            Self::Amd64 => name.into(),
            Self::Arm64 => format!("aarch64-linux-gnu-{name}"),
        }
    }

    /// Makes a Cargo command build static binaries for this architecture, and installs what that needs.
    pub fn configure(self, cargo: &mut Command) -> Result<()> {
        let prefix = format!("CARGO_TARGET_{}", self.target().to_uppercase().replace('-', "_"));
        cargo.env(format!("{prefix}_RUSTFLAGS"), "-Ctarget-feature=+crt-static");
        if self == Self::Amd64 {
            return Ok(());
        }
        host::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
        cargo.env(format!("{prefix}_LINKER"), self.tool("gcc"));
        if !command("rustup target add").arg(self.target()).succeeds() {
            // Without a prebuilt standard library, Cargo builds one. That is not a stable feature.
            cargo
                .arg("-Zbuild-std")
                .env("RUSTC_BOOTSTRAP", "1")
                .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_sources::library()?);
        }
        Ok(())
    }
}
