//! The documents that are in force, which are the last valid version of each.

use std::{collections::BTreeMap, sync::Arc};

use super::{Id, Kind, Object, Policy, labels};
use crate::document::{self, Problem, Tree};

/// The most documents that are loaded, counting all kinds and sources together.
const MAX_DOCUMENTS: usize = 2000;

/// The documents of one file, parsed but not yet validated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// The file's path, or the [`Kind::cluster_origin`] of an object from the cluster.
    pub origin: String,
    /// Each document, or the reason why it cannot be parsed.
    pub documents: Vec<Result<Arc<Tree>, Problem>>,
}

impl Loaded {
    /// Parses the contents of a file.
    pub fn parse(origin: &str, bytes: &[u8]) -> Self {
        let documents = document::parse(bytes).into_iter().map(|tree| tree.map(Arc::new));
        Self { origin: origin.into(), documents: documents.collect() }
    }
}

/// A valid document. It is persisted, so that it stays in force after a broken edit even if the
/// agent restarts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// Where the document came from, as in [`Loaded::origin`].
    pub origin: String,
    /// The document as it was written.
    pub document: Arc<Tree>,
}

impl From<Stored> for Loaded {
    fn from(Stored { origin, document }: Stored) -> Self {
        Self { origin, documents: vec![Ok(document)] }
    }
}

/// One version of a policy. It is persisted as its document.
#[derive(Clone, Debug)]
pub struct Version {
    /// The compiled policy.
    pub policy: Arc<Policy>,
    document: Arc<Tree>,
}

impl Version {
    /// Returns the document that the policy was compiled from. `try_from` compiles it again.
    pub fn document(&self) -> &Arc<Tree> {
        &self.document
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.policy == other.policy
    }
}

impl TryFrom<Arc<Tree>> for Version {
    type Error = &'static str;

    fn try_from(document: Arc<Tree>) -> Result<Self, Self::Error> {
        match Object::compile(&document) {
            Ok((_, Object::Policy(policy), _)) => Ok(Self { policy, document }),
            _ => Err("an approved policy is not valid"),
        }
    }
}

/// A valid document in the catalog.
#[derive(Debug)]
pub struct Entry {
    /// The document and its origin.
    pub stored: Stored,
    /// The compiled form of the document.
    pub object: Object,
    /// The warnings from its validation.
    pub notes: Vec<Problem>,
}

impl Entry {
    /// Returns whether the document came from the Kubernetes API and not from a file.
    pub fn is_from_cluster(&self, kind: Kind) -> bool {
        self.stored.origin.starts_with(&kind.cluster_origin(""))
    }
}

/// The documents in force.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    entries: BTreeMap<Id, Arc<Entry>>,
    /// The policies, from the lowest precedence to the highest.
    policies: Vec<Arc<Policy>>,
    /// For each of `policies`, the [`labels::bits`] that its selector requires.
    label_bits: Vec<u64>,
    /// The edits of apps that wait for the app's last member to end. `None` is a deletion.
    pending_edits: BTreeMap<Id, Option<Arc<Entry>>>,
}

impl Catalog {
    /// Rebuilds a catalog from persisted documents.
    pub fn restore(stored: Vec<Stored>) -> Self {
        Self::default().reloaded(stored.into_iter().map(Loaded::from).collect()).0
    }

    /// Builds the catalog for these files, and returns it with each problem and its origin. A
    /// document that has become invalid keeps the version that it has in `self`.
    pub fn reloaded(&self, files: Vec<Loaded>) -> (Self, Vec<(String, Problem)>) {
        let mut next = Self::default();
        let mut problems = Vec::new();
        let (mut broken_ids, mut broken_origins) = (Vec::new(), Vec::new());
        for Loaded { origin, documents } in files {
            for document in documents {
                let id = document.as_ref().ok().and_then(|tree| Id::of(tree));
                let added = document
                    .map_err(|problem| vec![problem])
                    .and_then(|tree| next.add(&origin, tree));
                let Err(found) = added else { continue };
                problems.extend(found.into_iter().map(|problem| (origin.clone(), problem)));
                match id.filter(|id| self.entries.contains_key(id)) {
                    Some(id) => broken_ids.push(id),
                    // The name is unreadable or mistyped, so the broken document could be any of
                    // those that this file had. Keep them all.
                    None => broken_origins.push(origin.clone()),
                }
            }
        }
        for (id, entry) in &self.entries {
            if broken_ids.contains(id) || broken_origins.contains(&entry.stored.origin) {
                next.entries.entry(id.clone()).or_insert_with(|| Arc::clone(entry));
            }
        }
        (next.indexed(), problems)
    }

    /// Returns a copy with the documents of `other` added. They replace those with the same id.
    #[must_use]
    pub fn overlaid(&self, other: &Self) -> Self {
        let mut all = self.clone();
        all.entries.extend(other.entries.clone());
        all.indexed()
    }

    fn indexed(mut self) -> Self {
        let policy = |entry: &Arc<Entry>| match &entry.object {
            Object::Policy(policy) => Some(Arc::clone(policy)),
            _ => None,
        };
        self.policies = self.entries.values().filter_map(policy).collect();
        self.policies.sort_by_key(|policy| policy.priority);
        self.label_bits = self.policies.iter().map(|policy| policy.selector.label_bits()).collect();
        self
    }

    fn add(&mut self, origin: &str, document: Arc<Tree>) -> Result<(), Vec<Problem>> {
        let refuse = |message: String| Err(vec![Problem::new(message).at_line(document.line)]);
        if self.entries.len() == MAX_DOCUMENTS {
            return refuse(format!("at most {MAX_DOCUMENTS} documents are loaded"));
        }
        let (id, object, notes) = Object::compile(&document)?;
        if let Some(first) = self.entries.get(&id) {
            return refuse(format!("{id} is already defined in {}", first.stored.origin));
        }
        let stored = Stored { origin: origin.to_owned(), document };
        self.entries.insert(id, Arc::new(Entry { stored, object, notes }));
        Ok(())
    }

    /// Keeps the version from `old` of each app that is in use, and makes its edit pending. Returns
    /// the apps whose pending edit is new.
    pub fn hold_back(&mut self, old: &Self, in_use: impl Iterator<Item = Id>) -> Vec<Id> {
        let object = |entry: &Option<Arc<Entry>>| entry.as_ref().map(|entry| entry.object.clone());
        let mut new_edits = Vec::new();
        for id in in_use {
            let Some(kept) =
                old.entries.get(&id).filter(|kept| self.get(&id) != Some(&kept.object))
            else {
                continue;
            };
            let edit = self.entries.insert(id.clone(), Arc::clone(kept));
            if old.pending_edits.get(&id).map(object) != Some(object(&edit)) {
                new_edits.push(id.clone());
            }
            self.pending_edits.insert(id, edit);
        }
        new_edits
    }

    /// Returns the apps that have a pending edit.
    pub fn held_back(&self) -> impl Iterator<Item = &Id> {
        self.pending_edits.keys()
    }

    /// Applies the pending edit of an app, if it has one.
    pub fn release(&mut self, id: &Id) {
        match self.pending_edits.remove(id) {
            Some(Some(edit)) => drop(self.entries.insert(id.clone(), edit)),
            Some(None) => drop(self.entries.remove(id)),
            None => {}
        }
    }

    /// Returns the object with exactly this id.
    pub fn get(&self, id: &Id) -> Option<&Object> {
        self.entries.get(id).map(|entry| &entry.object)
    }

    /// Finds the object that a name refers to in a namespace. The first choice is a file's object
    /// in that namespace, then a file's object without a namespace, and then the cluster's object.
    pub fn find(&self, kind: Kind, namespace: &str, name: &str) -> Option<(&Id, &Object)> {
        let found = [namespace, ""]
            .into_iter()
            .filter_map(|namespace| self.entries.get_key_value(&Id::new(kind, namespace, name)));
        found
            .min_by_key(|(_, entry)| entry.is_from_cluster(kind))
            .map(|(id, entry)| (id, &entry.object))
    }

    /// Returns the current version of the policy with this name.
    pub fn version(&self, name: &str) -> Option<Version> {
        let entry = self.entries.get(&Id::new(Kind::Policy, "", name))?;
        let Object::Policy(policy) = &entry.object else { return None };
        Some(Version { policy: Arc::clone(policy), document: Arc::clone(&entry.stored.document) })
    }

    /// Returns every document, sorted by id.
    pub fn entries(&self) -> impl Iterator<Item = (&Id, &Entry)> {
        self.entries.iter().map(|(id, entry)| (id, &**entry))
    }

    /// Returns the policies from the lowest precedence to the highest: by priority, and then by
    /// name.
    pub fn policies(&self) -> &[Arc<Policy>] {
        &self.policies
    }

    /// Returns the policies that might select a pod with these labels, in the order of
    /// [`Self::policies`]. This is a fast filter, so some of them may not select the pod.
    pub fn candidates(
        &self,
        labels: &BTreeMap<String, String>,
    ) -> impl Iterator<Item = &Arc<Policy>> + use<'_> {
        let present = labels::bits(labels);
        let all = self.policies.iter().zip(&self.label_bits);
        all.filter(move |(_, needed)| *needed & !present == 0).map(|(policy, _)| policy)
    }

    /// Returns the block devices that the policies name.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.policies.iter().flat_map(|policy| policy.devices())
    }

    /// Returns the documents to persist.
    pub fn stored(&self) -> impl Iterator<Item = &Stored> {
        self.entries.values().map(|entry| &entry.stored)
    }
}

#[cfg(any(test, feature = "examples"))]
impl Catalog {
    /// Builds a catalog for tests from each document's kind, name and the contents of its `spec`.
    pub fn example(documents: &[(Kind, &str, &str)]) -> Self {
        let tree = |(kind, name, spec): &(Kind, &str, &str)| {
            Ok(Arc::new(super::object::example(*kind, name, spec)))
        };
        let (catalog, problems) = Self::default().reloaded(vec![Loaded {
            origin: "f".into(),
            documents: documents.iter().map(tree).collect(),
        }]);
        assert_eq!(problems, []);
        catalog
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(name: &str, priority: &str) -> String {
        format!(
            "---\napiVersion: cgwarden.io/v1alpha1\nkind: CgroupPolicy\nmetadata: {{name: {name}}}\nspec: {{selector: {{}}, priority: {priority}}}\n"
        )
    }

    fn reload(catalog: &mut Catalog, files: &[(&str, String)]) -> (String, usize) {
        let load = |(origin, text): &(&str, String)| Loaded::parse(origin, text.as_bytes());
        let (next, problems) = catalog.reloaded(files.iter().map(load).collect());
        *catalog = Catalog::restore(next.stored().cloned().collect());
        let names: Vec<_> =
            catalog.policies().iter().map(|p| format!("{}{}", p.name, p.priority)).collect();
        (names.join(" "), problems.len())
    }

    #[test]
    fn policies_are_ordered_by_priority_and_then_name() {
        let file = policy("c", "0") + &policy("a", "5") + &policy("b", "0");
        assert_eq!(reload(&mut Catalog::default(), &[("f", file)]), ("b0 c0 a5".into(), 0));
    }

    #[test]
    fn a_broken_edit_keeps_the_last_good_version_of_that_policy_only() {
        let catalog = &mut Catalog::default();
        reload(catalog, &[("f", policy("a", "1") + &policy("b", "1") + &policy("c", "1"))]);
        assert_eq!(
            reload(catalog, &[("f", policy("a", "x") + &policy("b", "2"))]),
            ("a1 b2".into(), 1)
        );
        assert_eq!(
            reload(catalog, &[("f", policy("a", "[") + &policy("b", "3"))]),
            ("a1 b3".into(), 1)
        );
        assert_eq!(reload(catalog, &[]), (String::new(), 0));
    }

    #[test]
    fn a_name_is_defined_once() {
        let files = [("f", policy("a", "1")), ("g", policy("a", "2"))];
        assert_eq!(reload(&mut Catalog::default(), &files), ("a1".into(), 1));
    }

    #[test]
    fn a_file_for_every_namespace_wins_over_the_cluster_and_loses_to_a_file_for_one() {
        let rules = |namespace: &str| {
            format!(
                "{{apiVersion: apps.kusionstack.io/v1alpha1, kind: PodTransitionRule, metadata: {{name: r, namespace: '{namespace}'}}, spec: {{selector: {{}}}}}}"
            )
        };
        let mut catalog = Catalog::default();
        reload(
            &mut catalog,
            &[
                ("/all", rules("")),
                ("/one", rules("a")),
                (&Kind::Rules.cluster_origin("b/r"), rules("b")),
            ],
        );
        assert_eq!(
            ["a", "b"].map(|namespace| &*catalog
                .find(Kind::Rules, namespace, "r")
                .unwrap()
                .0
                .namespace),
            ["a", ""]
        );
    }
}
