//! Reads the files that a decision needs, and no others. A plain repair costs one read before its write.

use cgwarden_model::{
    identity::PodUid,
    setting::{BySetting, DEFAULT_PERIOD, File, Key, Limit, Node, Reading, Value, v1},
};

use crate::{
    cgroup::{ManagedDir, Tree},
    plan::{self, Observed, Usage},
};

/// The files that are read in the cgroup's ancestors too.
pub enum Ancestors {
    None,
    Of(Vec<File>),
    All,
}

/// Reads each target's file. Where the file has another value, it also reads what the guard and
/// the order of the writes depend on.
pub fn read_files<'a>(
    tree: &Tree,
    dirs: &[ManagedDir],
    targets: impl Iterator<Item = (&'a Key, Option<&'a Value>)>,
    node: &Node,
    ancestors: &Ancestors,
) -> Observed {
    let mut observed = Observed { dirs: vec![BySetting::new(); dirs.len()], ..Observed::default() };
    let Some(own) = dirs.first() else { return observed };
    let read = |observed: &mut Observed, key: &Key| {
        for (dir, files) in dirs.iter().zip(&mut observed.dirs) {
            files.entry(key.clone()).or_insert_with(|| tree.read(dir, key));
        }
    };
    for (key, value) in targets {
        read(&mut observed, key);
        if matches!(key.file, File::Cpus | File::Mems) && node.is_v1(key.file) {
            observed.use_childs_cpuset(key);
        }
        let Some(value) = value else { continue };
        // The burst is bounded by the quota, and leaving idle resets the weight.
        if key.file.is_idle_or_burst() {
            for file in key.file.companions() {
                read(&mut observed, &Key::from(*file));
            }
        }
        let highest =
            observed.differing(key, value, node.page_size).map(|(_, found)| found.limit()).max();
        let reads_ancestors = match ancestors {
            Ancestors::None => false,
            Ancestors::Of(files) => files.contains(&key.file),
            Ancestors::All => true,
        };
        if reads_ancestors && plan::depends_on_ancestors(key.file, node) {
            // Nothing can cap a limit of 0, and kubelet gives that limit to every huge page size.
            let values = if *value == Value::number(0) && highest.is_none() {
                Vec::new()
            } else {
                ancestor_values(tree, own, key)
            };
            observed.ancestors.insert(key.clone(), values);
        }
        let Some(highest) = highest else { continue };
        // On v2 no decision on the quota depends on the present burst.
        if key.file != File::CpuMax {
            for file in key.file.companions() {
                read(&mut observed, &Key::from(*file));
            }
        }
        if let Some(Limit::At(limit)) = value.limit().filter(|limit| Some(*limit) < highest)
            && let Some(usage) = usage(tree, own, key.file, limit)
        {
            if usage.reclaims_through_high {
                read(&mut observed, &File::MemoryHigh.into());
            }
            observed.usage.insert(key.clone(), usage);
        }
        if plan::is_bounded_by_parent(key.file, node) {
            let parent = parents(own).next().unwrap_or_default();
            observed.parent.extend(with_companions(tree, parent, [key].into_iter()));
        }
    }
    observed
}

/// Reads these settings, and the files that the kernel checks them against.
pub fn with_companions<'a>(
    tree: &Tree,
    directory: &str,
    keys: impl Iterator<Item = &'a Key>,
) -> BySetting<Reading> {
    let all = keys
        .flat_map(|key| key.file.companions().iter().copied().map(Key::from).chain([key.clone()]));
    all.map(|key| (key.clone(), tree.read(directory, &key))).collect()
}

/// Returns each ancestor's value, the nearest first. The root is left out, because it has no limits.
///
/// Idle and burst only depend on a container's pod. For those it returns the most that the pod lets
/// the container have.
pub fn ancestor_values(tree: &Tree, directory: &str, key: &Key) -> Vec<(String, Value)> {
    ancestor_values_by(directory, key, |directory, key| tree.value(directory, key))
}

/// Does the same with another way to get a directory's value.
pub fn ancestor_values_by(
    directory: &str,
    key: &Key,
    value_of: impl Fn(&str, &Key) -> Option<Value>,
) -> Vec<(String, Value)> {
    if !key.file.is_idle_or_burst() {
        let value = |parent: &str| Some((parent.to_owned(), value_of(parent, key)?));
        return parents(directory).filter_map(value).collect();
    }
    let Some(pod) = parents(directory).find(|parent| PodUid::of_directory(parent).is_some()) else {
        return Vec::new();
    };
    let limit = |directory: &str| value_of(directory, key)?.limit();
    let most = if key.file == File::CpuIdle {
        [pod].into_iter().chain(parents(pod)).filter_map(limit).max()
    } else {
        let [own, of_pod] =
            [directory, pod].map(|one| v1::bandwidth_on_either(|file| value_of(one, &file.into())));
        let period = own.period.unwrap_or(DEFAULT_PERIOD);
        let room = limit(pod).map(|burst| of_pod.quota_per(period).plus(burst));
        let quota = own.quota.filter(|quota| *quota != Limit::Max);
        room.zip(quota).map(|(room, quota)| room.minus(quota).unwrap_or(Limit::At(0)))
    };
    most.map(|most| (pod.to_owned(), Value::Limit(most))).into_iter().collect()
}

fn usage(tree: &Tree, directory: &str, file: File, limit: u64) -> Option<Usage> {
    let total = tree.usage(directory, file)?;
    // Reading `memory.stat` is slow, and the cache only matters near the limit.
    let is_near_limit = total + total / 10 > limit;
    let cache = if is_near_limit { tree.clean_cache(directory, file) } else { None };
    Some(Usage {
        total,
        working_set: total.saturating_sub(cache.unwrap_or(0)),
        reclaims_through_high: file == File::MemoryMax
            && total > limit
            && !tree.can_reclaim(directory),
    })
}

pub(super) fn parents(directory: &str) -> impl Iterator<Item = &str> {
    directory.rmatch_indices('/').map(|(end, _)| &directory[..end])
}
