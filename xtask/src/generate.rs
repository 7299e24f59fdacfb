//! The files in `deploy` that are made from other sources.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    chart, conda,
    dist::CHART,
    host::Run,
    programs::{self, Profile},
};

/// With `check`, fails if a file is stale instead of writing it.
pub fn run(check: bool) -> Result<()> {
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
    for resource in ["cgrouppolicies", "cgroupnodes", "cgroupoverrides", "rolloutbudgets"] {
        let mut agent =
            Command::new(programs::build(Arch::Amd64, Profile::Guest)?.join("cgwarden"));
        update(&format!("{CHART}/crds/{resource}.yaml"), agent.args(["crd", resource]).read()?)?;
    }

    let helm =
        |arguments: &str| Command::new(conda::helm()?).args(arguments.split(' ')).arg(CHART).read();
    chart::check()?;
    // The main manifest has to apply on every cluster that the chart supports.
    let template = "template cgwarden --namespace kube-system --set mode=audit --kube-version";
    update("deploy/cgwarden.yaml", helm(&format!("{template} 1.26"))?)?;
    let admission = "--show-only templates/admission.yaml --show-only templates/identity.yaml";
    update("deploy/admission.yaml", helm(&format!("{template} 1.30 {admission}"))?)
}
