//! A value in the `meta` table whose key is `leftover/` and a container's id.

use cgwarden_model::identity::{ContainerId, Name, PodPath, PodUid};
use serde::{Deserialize, Serialize};

use crate::{clock::Time, ledger::Leftover};

#[derive(Serialize, Deserialize)]
pub struct LeftoverRecord {
    id: ContainerId,
    uid: Option<PodUid>,
    pod_path: String,
    namespace: Option<String>,
    pod: Option<String>,
    container: Option<String>,
    deadline: Time,
}

impl From<&Leftover> for LeftoverRecord {
    fn from(Leftover { id, pod_path, name, deadline }: &Leftover) -> Self {
        let Name { namespace, pod, container, uid, id: _, tier: _ } = name.clone();
        let (id, pod_path) = (id.clone(), pod_path.as_str().into());
        Self { id, uid, pod_path, namespace, pod, container, deadline: *deadline }
    }
}

impl LeftoverRecord {
    /// Returns `None` if the path is not that of the record's pod.
    pub fn parse(self) -> Option<Leftover> {
        let Self { id, uid, pod_path, namespace, pod, container, deadline } = self;
        let pod_path = PodPath::new(&pod_path, uid.as_ref()?).ok()?;
        let name = Name { namespace, pod, container, uid, id: Some(id.clone()), tier: None };
        Some(Leftover { id, pod_path, name, deadline })
    }
}
