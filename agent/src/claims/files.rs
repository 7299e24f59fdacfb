//! Translates desired values from their cgroup v2 names to the files that this node has.

use cgwarden_model::setting::{File, Node, Settings, Value, v1};

use crate::ledger::{Desired, DesiredSettings, Unmet, Winner};

/// Returns the same settings under the names of their v1 files, where a controller is on v1.
pub fn in_node_files(claims: DesiredSettings, node: &Node) -> DesiredSettings {
    if node.v1.is_empty() {
        return claims;
    }
    let memory = claims.get(&File::MemoryMax.into()).and_then(|desired| desired.winner.as_ref());
    let others: Settings =
        memory.map(|claim| (File::MemoryMax.into(), claim.value.clone())).into_iter().collect();
    let mut in_files = DesiredSettings::new();
    for (key, desired) in &claims {
        let files = v1::files(key.file, node);
        if files.is_empty() {
            in_files.insert(key.clone(), desired.clone());
        }
        for (index, file) in files.into_iter().enumerate() {
            let part = |value: &Value| {
                let parts = v1::to_v1(key, value, &others, node).ok()?;
                parts.into_iter().find(|(part, _)| part.file == file).map(|(_, value)| value)
            };
            let claim = desired.winner.as_ref().and_then(|claim| {
                let force =
                    claim.force || file == File::Memsw && memory.is_some_and(|memory| memory.force);
                Some(Winner { value: part(&claim.value)?, force, ..claim.clone() })
            });
            let unmet = desired
                .unmet
                .as_deref()
                .map(|unmet| Unmet { value: unmet.value.as_ref().and_then(part), ..unmet.clone() });
            let unmet = unmet.filter(|unmet| index == 0 || unmet.value.is_some()).map(Box::new);
            let stack = desired
                .stack
                .iter()
                .map(|(manager, value)| (manager.clone(), value.as_ref().and_then(part)));
            if claim.is_some() || unmet.is_some() {
                in_files.insert(
                    key.in_file(file),
                    Desired {
                        winner: claim,
                        unmet,
                        stack: stack.collect(),
                        rival: desired.rival.clone(),
                    },
                );
            }
        }
    }
    in_files
}
