//! Programs from conda-forge.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::host::{self, Run, command};

/// The folder of these packages, given as `name=version`, without their dependencies.
pub fn packages(packages: &[&str]) -> Result<PathBuf> {
    let prefix = host::cache("conda")?.join(packages.join("+").replace('=', "-"));
    let done = prefix.join(".complete");
    let _lock = host::lock(&host::cache("conda")?)?;
    if !done.exists() {
        host::announce(&format!("Fetching {} from conda-forge", packages.join(" ")));
        command("micromamba create --yes --quiet --no-deps --override-channels --channel conda-forge --prefix")
            .arg(&prefix)
            .args(packages)
            .run()
            .context("this task needs micromamba on the PATH")?;
        fs::write(done, "")?;
    }
    Ok(prefix)
}

pub fn helm() -> Result<PathBuf> {
    Ok(packages(&["kubernetes-helm=3.19.0"])?.join("bin/helm"))
}
