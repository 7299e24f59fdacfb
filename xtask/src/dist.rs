//! What is released.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    conda,
    host::{self, Run},
    image,
    programs::{self, Profile},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const CHART: &str = "deploy/chart";

/// Makes the static binary, the chart package and the image archive, and returns their folder.
pub fn build(profile: Profile) -> Result<PathBuf> {
    let binary = programs::build(profile)?.join("cgwarden");
    let (folder, root) = (
        host::emptied(if profile == Profile::Release { "dist" } else { "node/dist" })?,
        host::emptied("image-root")?,
    );
    fs::copy(&binary, folder.join("cgwarden"))?;

    fs::create_dir_all(root.join("usr/local/bin"))?;
    fs::copy(&binary, root.join("usr/local/bin/cgwarden"))?;
    let archive = folder.join(format!("cgwarden-image-{VERSION}.tar"));
    image::write(
        &archive,
        &format!("cgwarden:{VERSION}"),
        &root,
        &["/usr/local/bin/cgwarden"],
        &["run"],
    )?;

    let versions = ["--version", VERSION, "--app-version", VERSION];
    Command::new(conda::helm()?)
        .args(["package", CHART])
        .args(versions)
        .arg("--destination")
        .arg(&folder)
        .read()?;
    Ok(folder)
}

/// What a user gets from the last commit, with no flag or tool of ours.
pub fn install_from_git(root: &Path) -> Result<()> {
    host::step("Installing from git");
    host::command("cargo install --quiet --locked cgwarden --git")
        .arg(format!("file://{}", host::workspace().display()))
        .arg("--root")
        .arg(root)
        .env("CARGO_TARGET_DIR", host::scratch("install")?)
        .current_dir(std::env::temp_dir())
        .run()
}
