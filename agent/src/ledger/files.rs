//! From claims, which go by the names of cgroup v2, to this node's files.

use cgwarden_model::setting::{File, Settings, Value, v1};

use super::{
    Want, Wanted, World,
    wanted::{Claim, Unmet},
};

impl World {
    pub fn in_files(&self, claims: Wanted) -> Wanted {
        if self.node.v1.is_empty() {
            return claims;
        }
        let memory = claims.get(&File::MemoryMax.into()).and_then(|want| want.claim.as_ref());
        let others: Settings =
            memory.map(|claim| (File::MemoryMax.into(), claim.value.clone())).into_iter().collect();
        let mut wanted = Wanted::new();
        for (key, want) in &claims {
            let files = v1::files(key.file, &self.node);
            if files.is_empty() {
                wanted.insert(key.clone(), want.clone());
            }
            for (index, file) in files.into_iter().enumerate() {
                let part = |value: &Value| {
                    let parts = v1::to_v1(key, value, &others, &self.node).ok()?;
                    parts.into_iter().find(|(part, _)| part.file == file).map(|(_, value)| value)
                };
                let claim = want.claim.as_ref().and_then(|claim| {
                    let force = claim.force
                        || file == File::Memsw && memory.is_some_and(|memory| memory.force);
                    Some(Claim { value: part(&claim.value)?, force, ..claim.clone() })
                });
                let unmet = want.unmet.as_deref().map(|unmet| Unmet {
                    value: unmet.value.as_ref().and_then(part),
                    ..unmet.clone()
                });
                let unmet = unmet.filter(|unmet| index == 0 || unmet.value.is_some()).map(Box::new);
                let stack = want
                    .stack
                    .iter()
                    .map(|(manager, value)| (manager.clone(), value.as_ref().and_then(part)));
                if claim.is_some() || unmet.is_some() {
                    wanted.insert(
                        key.in_file(file),
                        Want { claim, unmet, stack: stack.collect(), rival: want.rival.clone() },
                    );
                }
            }
        }
        wanted
    }
}
