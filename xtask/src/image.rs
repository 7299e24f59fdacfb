//! Container images as archives that `ctr images import` and `docker load` take.

use std::{fs, path::Path};

use anyhow::Result;
use serde_json::json;

use crate::host::{self, Run, command};

/// An image of one layer, which holds the files below `root`.
pub fn write(
    archive: &Path,
    name: &str,
    root: &Path,
    entrypoint: &[&str],
    arguments: &[&str],
) -> Result<()> {
    let parts = host::emptied("image")?;
    tar(root, &parts.join("layer.tar"))?;
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "Cmd": arguments, "Env": ["PATH=/usr/local/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", host::sha256(&fs::read(parts.join("layer.tar"))?))]},
    });
    fs::write(parts.join("config.json"), config.to_string())?;
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(parts.join("manifest.json"), manifest.to_string())?;
    tar(&parts, archive)
}

/// The same files give the same bytes.
pub fn tar(folder: &Path, archive: &Path) -> Result<()> {
    command("tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=go=rX --file")
        .arg(archive)
        .arg("--directory")
        .arg(folder)
        .arg(".")
        .run()
}
