//! Koordinator's annotations on a node's topology, parsed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::intent::parse;
use crate::{policy::annotations::ignored, setting::IdSet};

/// The CPU pools that koordlet publishes in the node's `NodeResourceTopology`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    pub shared: Vec<Pool>,
    pub best_effort: Vec<Pool>,
    pub system: IdSet,
    /// Whether kubelet's CPU manager hands out cpusets itself.
    pub is_static: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub node: u8,
    pub cpuset: IdSet,
}

impl Topology {
    /// From that object's annotations.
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
