//! Container images as archives in the OCI layout, which `ctr images import`, `docker load` and skopeo take.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    arch::Arch,
    host::{self, Run, command},
};

const MEDIA_TYPE: &str = "application/vnd.oci.image";

/// Writes an image that has one layer for each architecture, with the files below that architecture's folder.
pub fn write(
    archive: &Path,
    name: &str,
    roots: &[(Arch, impl AsRef<Path>)],
    entrypoint: &[&str],
    arguments: &[&str],
) -> Result<()> {
    let layout = host::emptied("image")?;
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let add = |kind: &str, bytes: &[u8]| {
        let digest = host::sha256(bytes);
        fs::write(layout.join("blobs/sha256").join(&digest), bytes)?;
        let (kind, digest) = (format!("{MEDIA_TYPE}.{kind}"), format!("sha256:{digest}"));
        anyhow::Ok(json!({"mediaType": kind, "digest": digest, "size": bytes.len()}))
    };
    let path_of = |blob: &Value| {
        format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"))
    };
    let (mut manifests, mut for_docker) = (Vec::new(), None);
    for (arch, root) in roots {
        tar(root.as_ref(), archive)?;
        let layer = add("layer.v1.tar", &fs::read(archive)?)?;
        let config = json!({
            "architecture": arch.name(),
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "Cmd": arguments, "Env": ["PATH=/usr/local/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = add("config.v1+json", config.to_string().as_bytes())?;
        for_docker.get_or_insert_with(
            || json!([{"Config": path_of(&config), "RepoTags": [name], "Layers": [path_of(&layer)]}]),
        );
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = json!({"os": "linux", "architecture": arch.name()});
        manifests.push(manifest);
    }
    let index = |manifests: &[Value]| {
        let kind = format!("{MEDIA_TYPE}.index.v1+json");
        json!({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}).to_string()
    };
    let mut image = add("index.v1+json", index(&manifests).as_bytes())?;
    image["annotations"] = json!({
        "io.containerd.image.name": format!("docker.io/library/{name}"),
        "org.opencontainers.image.ref.name": name.rsplit(':').next(),
    });
    fs::write(layout.join("index.json"), index(&[image]))?;
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    // Docker's classic image store only reads this file, which has room for one architecture.
    let for_docker = for_docker.context("an image needs an architecture")?;
    fs::write(layout.join("manifest.json"), for_docker.to_string())?;
    tar(&layout, archive)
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
