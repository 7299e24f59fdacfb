//! The sources of Rust's standard library, for targets that have no prebuilt one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    conda,
    host::{Run, command},
};

/// Returns the folder of the sources, from rustup or else from conda-forge.
pub fn library() -> Result<PathBuf> {
    const WITHIN: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(&command("rustc --print sysroot").read()?).join(WITHIN);
    if own.exists() || command("rustup component add rust-src").succeeds() {
        return Ok(own);
    }
    let version = command("rustc --version").read()?;
    let release = version.split(' ').nth(1).context("rustc shows no version")?;
    Ok(conda::packages(&[&format!("rust-src={release}")])?.join(WITHIN))
}
