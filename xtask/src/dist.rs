//! What is released, and the files in `deploy` that are made from other sources.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{
    conda, guest,
    host::{self, Run},
    image,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHART: &str = "deploy/chart";

/// Makes the static binary, the chart package and the image archive, and returns their folder.
pub fn build() -> Result<PathBuf> {
    let binary = guest::programs()?.join("cgwarden");
    let (folder, root) = (host::emptied("dist")?, host::emptied("image-root")?);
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

/// With `check`, fails if a file is stale instead of writing it.
pub fn generate(check: bool) -> Result<()> {
    let update = |path: &str, text: String| {
        let text = format!("# Made by `cargo xtask generate`.\n{text}\n");
        if check {
            ensure!(
                fs::read_to_string(path)? == text,
                "{path} is stale; run `cargo xtask generate`"
            );
        } else {
            fs::write(path, text)?;
        }
        Ok(())
    };
    let definition = Command::new(guest::programs()?.join("cgwarden")).arg("crd").read()?;
    update(&format!("{CHART}/crds/cgrouppolicies.yaml"), definition)?;

    let helm =
        |arguments: &str| Command::new(conda::helm()?).args(arguments.split(' ')).arg(CHART).read();
    helm(
        "lint --strict --set podMonitor.enabled=true,proxy.enabled=true,koordinator.enabled=true",
    )?;
    update(
        "deploy/cgwarden.yaml",
        helm("template cgwarden --namespace kube-system --set mode=audit")?,
    )
}
