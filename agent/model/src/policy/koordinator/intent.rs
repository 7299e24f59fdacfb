//! Koordinator's annotations on pods, parsed.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{
    document::Problem,
    policy::{
        Amounts, Declared,
        annotation_json::{ignored, parse},
    },
    setting::IdSet,
};

const RESOURCE_STATUS: &str = "scheduling.koordinator.sh/resource-status";
const RESOURCE_SPEC: &str = "node.koordinator.sh/extended-resource-spec";
const CPU_BURST: &str = "koordinator.sh/cpuBurst";
const MEMORY_QOS: &str = "koordinator.sh/memoryQOS";
const OOM_SCORE: &str = "koordinator.sh/oom-score-adj";
const OOM_SCORES: &str = "koordinator.sh/oom-score-adj-spec";

/// The requests in a pod's Koordinator annotations. A malformed annotation requests nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Intent {
    pub placement: Placement,
    /// The containers that have batch resources. The annotation does not say which are init
    /// containers.
    pub batch: Vec<Declared>,
    pub burst: Option<Burst>,
    pub memory: Option<MemoryQos>,
    oom_score: Option<i64>,
    oom_scores: BTreeMap<String, i64>,
    pub problems: Vec<String>,
}

/// The CPUs and NUMA nodes that the scheduler allocated to the pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    pub cpuset: IdSet,
    pub numa_node_resources: Vec<NumaShare>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct NumaShare {
    pub node: u8,
    pub resources: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Burst {
    pub policy: String,
    pub cpu_burst_percent: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemoryQos {
    pub policy: String,
    pub min_limit_percent: u32,
    pub low_limit_percent: u32,
    pub throttling_percent: u32,
    pub oom_kill_group: Option<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceSpec {
    containers: BTreeMap<String, Requirements>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: BTreeMap<String, String>,
    limits: BTreeMap<String, String>,
}

impl Intent {
    pub fn reads(name: &str) -> bool {
        [RESOURCE_STATUS, RESOURCE_SPEC, CPU_BURST, MEMORY_QOS, OOM_SCORE, OOM_SCORES]
            .contains(&name)
    }

    pub fn read(&mut self, name: &str, text: &str) {
        if let Err(problem) = self.try_read(name, text) {
            self.problems.push(ignored(name, problem));
        }
    }

    fn try_read(&mut self, name: &str, text: &str) -> Result<(), Problem> {
        let score = |score: i64| match score {
            -1000..=1000 => Ok(score),
            _ => Err(Problem::new("a score is from -1000 to 1000")),
        };
        match name {
            RESOURCE_STATUS => self.placement = parse(text)?,
            RESOURCE_SPEC => {
                let declare = |(name, given): (String, Requirements)| Declared {
                    name,
                    is_init: false,
                    requests: Amounts::new(&given.requests),
                    limits: Amounts::new(&given.limits),
                };
                self.batch =
                    parse::<ResourceSpec>(text)?.containers.into_iter().map(declare).collect();
            }
            CPU_BURST => self.burst = Some(parse(text)?),
            MEMORY_QOS => self.memory = Some(parse(text)?),
            OOM_SCORE => self.oom_score = Some(score(parse(text)?)?),
            _ => {
                let scores = parse::<BTreeMap<String, i64>>(text)?.into_iter();
                let checked = scores.map(|(name, number)| Ok((name, score(number)?)));
                self.oom_scores = checked.collect::<Result<_, Problem>>()?;
            }
        }
        Ok(())
    }

    pub fn oom_score_adj(&self, container: &str) -> Option<i64> {
        self.oom_scores.get(container).copied().or(self.oom_score)
    }
}
