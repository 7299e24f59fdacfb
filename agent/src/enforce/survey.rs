//! Reads what a decision needs, and no more: a plain repair costs one read before its write.

use cgwarden_model::setting::{BySetting, File, Key, Limit, Node, Reading, Value};

use crate::{
    cgroup::Tree,
    plan::{self, Survey, Usage},
};

/// For which files the ancestors are read too.
pub enum Depth {
    Own,
    Files(Vec<File>),
    All,
}

impl Tree {
    pub(super) fn survey<'a>(
        &self,
        levels: &[String],
        targets: impl Iterator<Item = (&'a Key, Option<&'a Value>)>,
        node: &Node,
        depth: &Depth,
    ) -> Survey {
        let mut survey =
            Survey { levels: vec![BySetting::new(); levels.len()], ..Survey::default() };
        let Some(own) = levels.first() else { return survey };
        let read = |survey: &mut Survey, key: &Key| {
            for (level, files) in levels.iter().zip(&mut survey.levels) {
                files.entry(key.clone()).or_insert_with(|| self.read(level, key));
            }
        };
        for (key, value) in targets {
            read(&mut survey, key);
            let Some(value) = value else { continue };
            let is_deep = match depth {
                Depth::Own => false,
                Depth::Files(files) => files.contains(&key.file),
                Depth::All => true,
            };
            // Nothing can cap a limit of 0, and kubelet gives that to every huge page size.
            if is_deep && plan::depends_on_ancestors(key.file, node) {
                let ancestors =
                    if *value == Value::number(0) { Vec::new() } else { self.ancestors(own, key) };
                survey.ancestors.insert(key.clone(), ancestors);
            }
            let highest =
                survey.differing(key, value, node.page_size).map(|(_, found)| found.limit()).max();
            let Some(highest) = highest else { continue };
            // No decision on a v2 quota depends on what the burst is now, nor the other way round.
            for file in key
                .file
                .companions()
                .iter()
                .filter(|_| !matches!(key.file, File::CpuMax | File::CpuBurst))
            {
                read(&mut survey, &Key::from(*file));
            }
            if let Some(Limit::At(limit)) = value.limit().filter(|limit| Some(*limit) < highest) {
                survey.usage.extend(
                    self.working_set(own, key.file, limit).map(|usage| (key.clone(), usage)),
                );
            }
            if plan::is_bounded_by_parent(key.file, node) {
                survey.parent.extend(self.read_with_companions(
                    parents(own).next().unwrap_or_default(),
                    [key].into_iter(),
                ));
            }
        }
        survey
    }

    pub(super) fn read_with_companions<'a>(
        &self,
        directory: &str,
        keys: impl Iterator<Item = &'a Key>,
    ) -> BySetting<Reading> {
        let all = keys.flat_map(|key| {
            key.file.companions().iter().copied().map(Key::from).chain([key.clone()])
        });
        all.map(|key| (key.clone(), self.read(directory, &key))).collect()
    }

    /// Each ancestor's value, the nearest first. The root has no limits.
    pub(super) fn ancestors(&self, directory: &str, key: &Key) -> Vec<(String, Value)> {
        parents(directory)
            .filter_map(|parent| Some((parent.to_owned(), self.value(parent, key)?)))
            .collect()
    }

    fn working_set(&self, directory: &str, file: File, limit: u64) -> Option<Usage> {
        let total = self.usage(directory, file)?;
        // `memory.stat` is slow, and only matters near the limit.
        let is_near = total + total / 10 > limit;
        let cache = is_near.then(|| self.inactive_cache(directory, file)).flatten();
        Some(Usage { total, working_set: total.saturating_sub(cache.unwrap_or(0)) })
    }
}

fn parents(directory: &str) -> impl Iterator<Item = &str> {
    directory.rmatch_indices('/').map(|(end, _)| &directory[..end])
}
