//! Checks of the chart that need no cluster.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{conda, dist::CHART, host::Run};

/// These values turn every template on.
const ALL_VALUES: &str = "tests/fixtures/chart-values.yaml";

pub fn check() -> Result<()> {
    let helm = |arguments: &str| {
        let mut helm = Command::new(conda::helm()?);
        helm.args(arguments.split(' ')).arg(CHART);
        anyhow::Ok(helm)
    };
    helm(&format!("lint --strict --values {ALL_VALUES}"))?.read()?;
    let rendered =
        helm(&format!("template cgwarden --kube-version 1.34 --is-upgrade --values {ALL_VALUES}"))?
            .read()?;
    for kind in [
        "Deployment",
        "Job",
        "PodMonitor",
        "PrometheusRule",
        "ConfigMap",
        "CgroupPolicy",
        "ResourceQuota",
    ] {
        ensure!(rendered.contains(&format!("\nkind: {kind}\n")), "the chart renders no {kind}");
    }
    for line in
        ["dnsPolicy: ClusterFirstWithHostNet", "mountPropagation: None", "type: super_t", "- arm64"]
    {
        ensure!(rendered.contains(line), "the chart does not render {line}");
    }
    for slip in ["mod=audit", "mode=off", "controller.replica=2", "policies.web.priority=1"] {
        ensure!(
            !helm(&format!("template cgwarden --set {slip}"))?.succeeds(),
            "the chart takes {slip}"
        );
    }
    check_readme()
}

/// Checks that the README names each value of the schema.
fn check_readme() -> Result<()> {
    let schema: Value =
        serde_json::from_str(&fs::read_to_string(format!("{CHART}/values.schema.json"))?)?;
    let readme = fs::read_to_string(format!("{CHART}/README.md"))?;
    for (name, value) in schema["properties"].as_object().context("the schema has no properties")? {
        let names = match value["properties"].as_object() {
            Some(fields) => fields.keys().map(|field| format!("{name}.{field}")).collect(),
            None => vec![name.clone()],
        };
        for name in names {
            ensure!(readme.contains(&format!("`{name}`")), "the chart's README lacks {name}");
        }
    }
    Ok(())
}
