//! Translates desired values from their cgroup v2 names to the files that this node has.

use cgwarden_model::setting::{File, Node, Settings, Value, v1};

use crate::ledger::{Desired, DesiredSettings, Unmet, Winner};

/// Returns the same settings under the names of their v1 files, where a controller is on v1.
pub fn in_node_files(settings: DesiredSettings, node: &Node) -> DesiredSettings {
    if node.v1.is_empty() {
        return settings;
    }
    let memory = settings.get(&File::MemoryMax.into()).and_then(|desired| desired.winner.as_ref());
    let others: Settings =
        memory.map(|winner| (File::MemoryMax.into(), winner.value.clone())).into_iter().collect();
    let coming = settings.get(&File::MemoryMax.into()).and_then(Desired::value_if_enforced);
    let others_if_enforced: Settings =
        coming.map(|value| (File::MemoryMax.into(), value.clone())).into_iter().collect();
    let mut in_files = DesiredSettings::new();
    for (key, desired) in &settings {
        let files = v1::files(key.file, node);
        if files.is_empty() {
            in_files.insert(key.clone(), desired.clone());
        }
        for (index, file) in files.into_iter().enumerate() {
            let part_beside = |value: &Value, others: &Settings| {
                let parts = v1::to_v1(key, value, others, node).ok()?;
                parts.into_iter().find(|(part, _)| part.file == file).map(|(_, value)| value)
            };
            let part = |value: &Value| part_beside(value, &others);
            let unmet_part = |value: &Value| part_beside(value, &others_if_enforced);
            let audited = desired.audited.iter();
            let audited = audited.filter_map(|(by, value)| Some((by.clone(), unmet_part(value)?)));
            let winner = desired.winner.as_ref().and_then(|winner| {
                let force = winner.force
                    || file == File::Memsw && memory.is_some_and(|memory| memory.force);
                Some(Winner { value: part(&winner.value)?, force, ..winner.clone() })
            });
            let unmet = desired.unmet.as_deref().map(|unmet| Unmet {
                value: unmet.value.as_ref().and_then(unmet_part),
                ..unmet.clone()
            });
            let unmet = unmet.filter(|unmet| index == 0 || unmet.value.is_some()).map(Box::new);
            let stack = desired
                .stack
                .iter()
                .map(|(manager, value)| (manager.clone(), value.as_ref().and_then(part)));
            if winner.is_some() || unmet.is_some() {
                in_files.insert(
                    key.in_file(file),
                    Desired {
                        winner,
                        unmet,
                        stack: stack.collect(),
                        audited: audited.collect(),
                        rival: desired.rival.clone(),
                    },
                );
            }
        }
    }
    in_files
}
