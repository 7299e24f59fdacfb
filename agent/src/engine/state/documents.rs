//! The documents as each source last gave them. They have a lock of their own, because compiling
//! them takes too long for the engine's.

use std::collections::BTreeMap;

use cgwarden_model::policy::{Catalog, Kind, Loaded};

pub struct DocumentSources {
    files: Vec<Loaded>,
    cluster: BTreeMap<Kind, Vec<Loaded>>,
}

impl DocumentSources {
    /// The documents from the store stay in force until their source has listed them.
    pub fn restore(catalog: &Catalog, has_kubernetes: bool) -> Self {
        let (mut files, mut cluster) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (id, entry) in catalog.entries() {
            if !entry.is_from_cluster(id.kind) {
                files.push(entry.stored.clone().into());
            } else if has_kubernetes {
                cluster.entry(id.kind).or_default().push(entry.stored.clone().into());
            }
        }
        Self { files, cluster }
    }

    pub fn set_files(&mut self, files: Vec<Loaded>) {
        self.files = files;
    }

    /// Replaces the cluster's objects of one kind, and returns whether they changed.
    pub fn set_cluster_objects(&mut self, kind: Kind, objects: Vec<Loaded>) -> bool {
        let changed = self.cluster.get(&kind) != Some(&objects);
        self.cluster.insert(kind, objects);
        changed
    }

    /// Returns the files first, so that a file wins over a cluster object of the same name.
    pub fn all(&self) -> Vec<Loaded> {
        self.files.iter().chain(self.cluster.values().flatten()).cloned().collect()
    }
}
