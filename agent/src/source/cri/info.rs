//! Parses the JSON that containerd and CRI-O add to a verbose container status. Only the resources
//! and one annotation are read, because the rest contains the container's environment variables.

use std::collections::BTreeMap;

use cgwarden_model::setting::Resources;
use cgwarden_proto::hooks::LinuxContainerResources;
use serde::Deserialize;

use crate::source::wire::from_wire;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    /// The configuration that kubelet requested. Only containerd reports it.
    config: Option<Spec<LinuxContainerResources>>,
    runtime_spec: Option<Spec<Oci>>,
}

#[derive(Deserialize)]
struct Spec<R> {
    linux: Option<Linux<R>>,
    process: Option<Process>,
    annotations: Option<Annotations>,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "run.oci.systemd.subgroup")]
    subgroup: Option<String>,
}

#[derive(Deserialize)]
struct Linux<R> {
    resources: Option<R>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Process {
    oom_score_adj: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Oci {
    memory: Memory,
    cpu: Cpu,
    hugepage_limits: Vec<HugepageLimit>,
    unified: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Memory {
    limit: i64,
    swap: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cpu {
    shares: i64,
    quota: i64,
    period: i64,
    cpus: String,
    mems: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HugepageLimit {
    page_size: String,
    limit: u64,
}

impl Info {
    /// Parses the JSON. CRI does not specify its format, so JSON that cannot be parsed is treated
    /// as empty.
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn created(self) -> Option<Resources> {
        self.config?.linux?.resources.map(from_wire)
    }

    /// Returns the name that crun has been asked to give the container's child cgroup.
    pub fn subgroup(&self) -> Option<String> {
        self.runtime_spec.as_ref()?.annotations.as_ref()?.subgroup.clone()
    }

    pub fn stored(&self) -> Option<Resources> {
        let Spec { linux, process, .. } = self.runtime_spec.as_ref()?;
        let Oci { memory, cpu, hugepage_limits, unified } = linux.as_ref()?.resources.as_ref()?;
        Some(Resources {
            cpu_period: cpu.period,
            cpu_quota: cpu.quota,
            cpu_shares: cpu.shares,
            memory: memory.limit,
            memory_and_swap: memory.swap,
            oom_score_adj: process.as_ref().and_then(|process| process.oom_score_adj).unwrap_or(0),
            cpus: cpu.cpus.clone(),
            mems: cpu.mems.clone(),
            hugepages: hugepage_limits
                .iter()
                .map(|page| (page.page_size.clone(), page.limit))
                .collect(),
            unified: unified.clone(),
        })
    }
}
