//! What an operator's command is about, and why it may not be done.

use cgwarden_model::{
    identity::{ManagedId, Target},
    setting::{Invalid, nearest, quote},
};

use super::core::Core;
use crate::ledger::{Container, Pod};

#[derive(Debug, thiserror::Error)]
pub enum Denial {
    /// The target names no one pod or container.
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// Another manager has a setting.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Refused(String),
}

impl Core {
    /// The pod that a target is in, and what it covers there.
    pub fn find(&self, target: &Target) -> Result<(&Pod, Vec<ManagedId>), Denial> {
        let families = || {
            self.ledger
                .containers()
                .filter_map(|container| Some((self.ledger.pod(&container.pod)?, container)))
        };
        let only = |(pod, container): (_, &Container)| {
            (pod, vec![ManagedId::Container(container.id.clone())])
        };
        let (found, typed) = match target {
            Target::IdPrefix(prefix) => {
                let matches: Vec<_> = families()
                    .filter(|(_, container)| container.id.as_str().starts_with(prefix))
                    .collect();
                let exact = matches.iter().find(|(_, container)| container.id.as_str() == prefix);
                if matches.len() > 1 && exact.is_none() {
                    return Err(Denial::NotFound(format!(
                        "{} containers have an id that starts with {}",
                        matches.len(),
                        quote(prefix)
                    )));
                }
                (exact.or(matches.first()).copied().map(only), prefix.clone())
            }
            Target::Named { namespace, pod, container: None } => {
                // A pod that was made again under its name can overlap with the old one.
                let named = self
                    .ledger
                    .pods()
                    .filter(|known| known.namespace == *namespace && known.name == *pod);
                let newest =
                    named.max_by_key(|pod| self.ledger.containers_of(pod).map(|c| c.give_up).max());
                (
                    newest.map(|pod| (pod, self.ledger.family_ids(&pod.uid))),
                    format!("{namespace}/{pod}"),
                )
            }
            Target::Named { namespace, pod, container: Some(name) } => {
                let named = families().filter(|(known, container)| {
                    known.namespace == *namespace && known.name == *pod && container.name == *name
                });
                (
                    named.max_by_key(|(_, container)| container.give_up).map(only),
                    format!("{namespace}/{pod}/{name}"),
                )
            }
        };
        found.ok_or_else(|| {
            let pods = self.ledger.pods().map(|pod| format!("{}/{}", pod.namespace, pod.name));
            let containers = families().map(|(pod, container)| {
                format!("{}/{}/{}", pod.namespace, pod.name, container.name)
            });
            let hint = nearest(&typed, pods.chain(containers))
                .map(|name| format!("; did you mean {}?", quote(&name)));
            Denial::NotFound(format!(
                "nothing on this node is {}{}",
                quote(&typed),
                hint.unwrap_or_default()
            ))
        })
    }
}
