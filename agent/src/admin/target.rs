//! Finds the pod or container that a command names.

use cgwarden_model::{
    identity::Target,
    setting::{nearest, quote},
};

use super::error::AdminError;
use crate::ledger::{InPod, Ledger};

pub fn find<'a>(ledger: &'a Ledger, target: &Target) -> Result<InPod<'a>, AdminError> {
    let containers = || {
        ledger.containers().filter_map(|container| Some((ledger.pod(&container.pod)?, container)))
    };
    let managed = |(pod, container)| InPod { pod, container: Some(container) };
    // A pod or container that was made again under its name can overlap with the old one. The
    // newer container has the later deadline for its directory.
    let (found, typed) = match target {
        Target::IdPrefix(prefix) => {
            let matches: Vec<_> = containers()
                .filter(|(_, container)| container.id.as_str().starts_with(prefix))
                .collect();
            let exact = matches.iter().find(|(_, container)| container.id.as_str() == prefix);
            if matches.len() > 1 && exact.is_none() {
                let (count, prefix) = (matches.len(), quote(prefix));
                return Err(AdminError::NotFound(format!(
                    "{count} containers have an id that starts with {prefix}"
                )));
            }
            (exact.or(matches.first()).copied().map(managed), prefix.clone())
        }
        Target::Named { namespace, pod, container: None } => {
            let named =
                ledger.pods().filter(|known| known.namespace == *namespace && known.name == *pod);
            let newest =
                named.max_by_key(|pod| ledger.containers_of(pod).map(|one| one.dir_deadline).max());
            (newest.map(|pod| InPod { pod, container: None }), format!("{namespace}/{pod}"))
        }
        Target::Named { namespace, pod, container: Some(name) } => {
            let named = containers().filter(|(known, container)| {
                known.namespace == *namespace && known.name == *pod && container.name == *name
            });
            let newest = named.max_by_key(|(_, container)| container.dir_deadline);
            (newest.map(managed), format!("{namespace}/{pod}/{name}"))
        }
    };
    found.ok_or_else(|| {
        let pods = ledger.pods().map(|pod| format!("{}/{}", pod.namespace, pod.name));
        let containers = containers()
            .map(|(pod, container)| format!("{}/{}/{}", pod.namespace, pod.name, container.name));
        let hint = nearest(&typed, pods.chain(containers))
            .map(|name| format!("; did you mean {}?", quote(&name)));
        AdminError::NotFound(format!(
            "nothing on this node is {}{}",
            quote(&typed),
            hint.unwrap_or_default()
        ))
    })
}
