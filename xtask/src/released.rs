//! The chart and the image of the first release, built from the history for the scenario of an upgrade.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use crate::{
    arch::Arch,
    cargo, dist,
    host::{self, Run, command},
    progress,
};

const COMMIT: &str = "10c5c9c";

/// Puts the chart in `released-chart` in this folder, and the image `cgwarden:released` beside it.
pub fn pack(folder: &Path) -> Result<()> {
    let cache = host::cache(&format!("release-{COMMIT}"))?;
    let _lock = host::lock(&cache)?;
    if !cache.join("cgwarden").exists() {
        progress::step("Build the first release", || build(&cache))?;
    }
    command("cp --recursive")
        .arg(cache.join("deploy/chart"))
        .arg(folder.join("released-chart"))
        .run()?;
    dist::write_image(&[(Arch::Amd64, cache.join("cgwarden"))], "released", folder)
}

fn build(cache: &Path) -> Result<()> {
    let (archive, target) = (cache.join("source.tar"), Arch::Amd64.target());
    command(&format!("git archive {COMMIT} --output"))
        .arg(&archive)
        .run()
        .context("this needs the whole history")?;
    command("tar --extract --file").arg(&archive).current_dir(cache).run()?;
    // The scenario measures no speed, so the build is optimised no more than emulation needs.
    cargo::run(
        command(&format!("cargo build --locked --release --package cgwarden --target {target}"))
            .current_dir(cache)
            .env("CARGO_TARGET_DIR", cache.join("target"))
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static")
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_RELEASE_LTO", "off")
            .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16"),
    )?;
    fs::rename(cache.join(format!("target/{target}/release/cgwarden")), cache.join("cgwarden"))?;
    Ok(fs::remove_dir_all(cache.join("target"))?)
}
