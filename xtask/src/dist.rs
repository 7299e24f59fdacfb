//! What is released.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    arch::Arch,
    cargo, conda,
    host::{self, Run},
    image,
    programs::{self, Profile},
    progress,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PLUGIN: &str = "kubectl-cgwarden";
pub const CHART: &str = "deploy/chart";

/// Makes the static binaries and the plugin's archive for each architecture, and one chart package,
/// image archive and krew manifest for all of them. Returns their folder.
///
/// Only the release profile writes to `target/dist`, so that nobody ships a test build.
pub fn build(architectures: &[Arch], profile: Profile) -> Result<PathBuf> {
    let folder = host::emptied(if profile == Profile::Release { "dist" } else { "node/dist" })?;
    let (mut agents, mut platforms) = (Vec::new(), String::new());
    for &arch in architectures {
        let programs = programs::build(arch, profile)?;
        for name in ["cgwarden", PLUGIN] {
            fs::copy(programs.join(name), folder.join(arch.qualify(name)))?;
        }
        agents.push((arch, programs.join("cgwarden")));
        platforms += &pack_plugin(arch, &programs.join(PLUGIN), &folder)?;
    }
    write_image(&agents, VERSION, &folder)?;
    write_krew_manifest(&platforms, &folder)?;

    let versions = ["--version", VERSION, "--app-version", VERSION];
    Command::new(conda::helm()?)
        .args(["package", CHART])
        .args(versions)
        .arg("--destination")
        .arg(&folder)
        .read()?;
    Ok(folder)
}

/// Writes the archive of an image that holds the agent for each of these architectures.
pub fn write_image(agents: &[(Arch, PathBuf)], tag: &str, folder: &Path) -> Result<()> {
    let mut roots = Vec::new();
    for (arch, binary) in agents {
        let root = host::emptied(&arch.qualify("image-root"))?;
        fs::create_dir_all(root.join("usr/local/bin"))?;
        fs::copy(binary, root.join("usr/local/bin/cgwarden"))?;
        roots.push((*arch, root));
    }
    let (archive, name) = (format!("cgwarden-image-{tag}.tar"), format!("cgwarden:{tag}"));
    image::write(&folder.join(archive), &name, &roots, &["/usr/local/bin/cgwarden"], &["run"])
}

/// Writes the plugin's archive, and returns its entry for the krew manifest.
fn pack_plugin(arch: Arch, binary: &Path, folder: &Path) -> Result<String> {
    let (root, arch) = (host::emptied("plugin-root")?, arch.name());
    fs::copy(binary, root.join(PLUGIN))?;
    fs::copy("LICENSE", root.join("LICENSE"))?;
    let name = format!("{PLUGIN}-{VERSION}-linux-{arch}.tar");
    image::tar(&root, &folder.join(&name))?;
    host::command("gzip --fast --no-name").arg(folder.join(&name)).run()?;
    let digest = host::sha256(&fs::read(folder.join(format!("{name}.gz")))?);
    Ok(format!(
        "    - selector:
        matchLabels: {{os: linux, arch: {arch}}}
      # Put the archive's URL here before you add this manifest to an index.
      uri: {name}.gz
      sha256: {digest}
      bin: {PLUGIN}
"
    ))
}

fn write_krew_manifest(platforms: &str, folder: &Path) -> Result<()> {
    let manifest = format!(
        "apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: cgwarden
spec:
  version: v{VERSION}
  shortDescription: Show and change the cgroup settings of pods
  description: |
    Shows whether cgwarden's policies are in force in the whole cluster, explains
    each pod's settings, drift and OOM kills, and raises limits for a time.
  caveats: |
    For completion, link kubectl-cgwarden as kubectl_complete-cgwarden in your PATH.
  platforms:
{platforms}"
    );
    Ok(fs::write(folder.join("krew.yaml"), manifest)?)
}

/// Installs the last commit as a user would, with no flag or tool of ours.
pub fn install_from_git(root: &Path) -> Result<()> {
    progress::step("Install from git", || {
        cargo::run(
            host::command("cargo install --locked cgwarden --git")
                .arg(format!("file://{}", host::workspace().display()))
                .arg("--root")
                .arg(root)
                .env("CARGO_TARGET_DIR", host::scratch("install")?)
                .current_dir(std::env::temp_dir()),
        )
    })
}
