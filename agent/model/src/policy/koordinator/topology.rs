//! Koordinator's annotations on a node's topology, parsed.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    policy::annotation_json::{ignored, parse},
    setting::IdSet,
};

/// The CPU pools that koordlet publishes in the node's `NodeResourceTopology`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// The CPUs that pods without exclusive CPUs share.
    pub shared: Vec<Pool>,
    /// The CPUs that best-effort pods share.
    pub best_effort: Vec<Pool>,
    /// The CPUs that are reserved for pods of the `SYSTEM` class.
    pub system: IdSet,
    /// Whether kubelet's CPU manager has the static policy, and so assigns cpusets itself.
    pub is_static: bool,
}

/// The CPUs of a pool on one NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Pool {
    /// The id of the NUMA node.
    pub node: u8,
    /// The pool's CPUs on that node.
    pub cpuset: IdSet,
}

impl Topology {
    /// Parses the annotations of a `NodeResourceTopology`.
    pub fn new(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Manager {
            policy: String,
        }
        fn get<T: DeserializeOwned + Default>(
            annotations: &BTreeMap<String, String>,
            name: &str,
        ) -> Result<T, String> {
            let parsed = annotations.get(name).map_or_else(|| Ok(T::default()), |text| parse(text));
            parsed.map_err(|problem| ignored(name, problem))
        }
        Ok(Self {
            shared: get(annotations, "node.koordinator.sh/cpu-shared-pools")?,
            best_effort: get(annotations, "node.koordinator.sh/be-cpu-shared-pools")?,
            system: get::<Pool>(annotations, "node.koordinator.sh/system-qos-resource")?.cpuset,
            is_static: get::<Manager>(annotations, "kubelet.koordinator.sh/cpu-manager-policy")?
                .policy
                == "static",
        })
    }
}
