//! The documents that are in force, which are the last valid version of each.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use super::{Id, Kind, Object, Policy, labels};
use crate::document::{self, Problem, Size, Tree};

/// The most documents that are loaded, counting all kinds and sources together.
const MAX_DOCUMENTS: usize = 2000;
/// A file's problems beyond this many are only counted.
const MAX_PROBLEMS_PER_FILE: usize = 20;

/// A problem, with the origin of the document that has it.
pub type Finding = (String, Problem);

/// The documents of one file, parsed but not yet validated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// The file's path, or the [`Kind::cluster_origin`] of an object from the cluster.
    pub origin: String,
    /// Each document, or the reason why it cannot be parsed.
    pub documents: Vec<Result<Arc<Tree>, Problem>>,
    /// Why the file or directory shows no documents, if that need not mean that they were deleted.
    /// This is only a problem if it had some.
    absence: Option<&'static str>,
}

impl Loaded {
    /// Wraps documents that are already parsed.
    pub fn new(origin: String, documents: Vec<Result<Arc<Tree>, Problem>>) -> Self {
        Self { origin, documents, absence: None }
    }

    /// Stands for a file or directory whose documents stay as they are, for this reason.
    pub fn absent(origin: &str, reason: &'static str) -> Self {
        Self { origin: origin.into(), documents: Vec::new(), absence: Some(reason) }
    }

    /// Parses the contents of a file.
    pub fn parse(origin: &str, bytes: &[u8]) -> Self {
        if document::is_blank(bytes) {
            return Self::absent(origin, "the file is empty; to remove its documents, delete it");
        }
        let documents = document::parse(bytes).into_iter().map(|tree| tree.map(Arc::new));
        Self::new(origin.into(), documents.collect())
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
        Self::new(origin, vec![Ok(document)])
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
        match Object::compile_stored(&document) {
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
    /// Returns the document's file, and the directory of that file.
    fn origins(&self) -> impl Iterator<Item = &str> {
        Path::new(&self.stored.origin).ancestors().take(2).filter_map(Path::to_str)
    }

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
    /// Rebuilds a catalog from persisted documents, and returns it with the problems of those that
    /// this version cannot read.
    pub fn restore(stored: Vec<Stored>) -> (Self, Vec<Finding>) {
        let (mut catalog, mut problems) = (Self::default(), Vec::new());
        for stored in stored {
            match Object::compile_stored(&stored.document) {
                Ok((id, object, notes)) => {
                    catalog.entries.insert(id, Arc::new(Entry { stored, object, notes }));
                }
                Err(found) => {
                    problems.extend(found.into_iter().map(|one| (stored.origin.clone(), one)))
                }
            }
        }
        (catalog.indexed(), problems)
    }

    /// Builds the catalog for these files, and returns it with each problem and its origin. A
    /// document that has become invalid keeps the version that it has in `self`.
    pub fn reloaded(&self, files: Vec<Loaded>) -> (Self, Vec<Finding>) {
        let (mut next, mut problems, mut size) = (Self::default(), Vec::new(), Size::default());
        let (mut broken_ids, mut broken_origins) = (BTreeSet::new(), BTreeSet::new());
        let used_origins: BTreeSet<_> =
            self.entries.values().flat_map(|entry| entry.origins()).collect();
        for Loaded { origin, mut documents, absence } in files {
            if let Some(reason) = absence.filter(|_| used_origins.contains(&*origin)) {
                documents.push(Err(Problem::new(reason)));
            }
            let mut count = 0;
            for document in documents {
                let id = document.as_ref().ok().and_then(|tree| Id::of(tree));
                let added = document
                    .map_err(|problem| vec![problem])
                    .and_then(|tree| next.add(&origin, tree, self, &mut size));
                let Err(found) = added else { continue };
                let room = MAX_PROBLEMS_PER_FILE.saturating_sub(count);
                count += found.len();
                problems.extend(found.into_iter().take(room).map(|one| (origin.clone(), one)));
                match id.filter(|id| self.entries.contains_key(id)) {
                    Some(id) => broken_ids.insert(id),
                    // The name is unreadable or mistyped, so the broken document could be any of
                    // those that this file had. Keep them all.
                    None => broken_origins.insert(origin.clone()),
                };
            }
            if count > MAX_PROBLEMS_PER_FILE {
                let more = count - MAX_PROBLEMS_PER_FILE;
                problems
                    .push((origin, Problem::new(format!("{more} more problems are not shown"))));
            }
        }
        for (id, entry) in &self.entries {
            if broken_ids.contains(id) || entry.origins().any(|one| broken_origins.contains(one)) {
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

    /// `size` is that of the documents that have been added so far.
    fn add(
        &mut self,
        origin: &str,
        document: Arc<Tree>,
        old: &Self,
        size: &mut Size,
    ) -> Result<(), Vec<Problem>> {
        let refuse = |message: String| Err(vec![Problem::new(message).at_line(document.line)]);
        if self.entries.len() == MAX_DOCUMENTS {
            return refuse(format!("at most {MAX_DOCUMENTS} documents are loaded"));
        }
        let total = *size + document.size();
        if !total.fits_in(Size::MAX_TOTAL) {
            return refuse(Size::total_exceeded().message);
        }
        let (id, object, notes) = Object::compile(&document)?;
        if let Some(first) = self.entries.get(&id) {
            return refuse(format!("{id} is already defined in {}", first.stored.origin));
        }
        let stored = Stored { origin: origin.to_owned(), document };
        // Sharing an unchanged entry makes it quick to compare the two catalogs.
        let unchanged = old.entries.get(&id).filter(|entry| entry.stored == stored).cloned();
        self.entries
            .insert(id, unchanged.unwrap_or_else(|| Arc::new(Entry { stored, object, notes })));
        *size = total;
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
        let (catalog, problems) = Self::default()
            .reloaded(vec![Loaded::new("f".into(), documents.iter().map(tree).collect())]);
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
        *catalog = Catalog::restore(next.stored().cloned().collect()).0;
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
    fn only_deleting_a_file_or_a_document_removes_it() {
        let catalog = &mut Catalog::default();
        assert_eq!(reload(catalog, &[("/d/f", " \n".into())]), (String::new(), 0));
        reload(catalog, &[("/d/f", policy("a", "1"))]);
        for blank in ["", "\u{feff}\r\n"] {
            assert_eq!(reload(catalog, &[("/d/f", blank.into())]), ("a1".into(), 1));
        }
        for (directory, kept) in [("/d", 1), ("/other", 0)] {
            let (next, problems) = catalog.reloaded(vec![Loaded::absent(directory, "it is away")]);
            assert_eq!((next.policies().len(), problems.len()), (kept, kept));
        }
        assert_eq!(reload(catalog, &[("/d/f", "# nothing\n".into())]), (String::new(), 0));
    }

    #[test]
    fn a_stored_policy_that_validation_now_rejects_stays_in_force() {
        let text = policy("a", "1").replace("{}", "{namespaces: }");
        let document = Loaded::parse("f", text.as_bytes()).documents.remove(0).unwrap();
        assert!(Version::try_from(Arc::clone(&document)).is_ok());
        let (mut catalog, problems) =
            Catalog::restore(vec![Stored { origin: "f".into(), document }]);
        assert_eq!(problems, []);
        assert_eq!(reload(&mut catalog, &[("f", text)]), ("a1".into(), 1));
    }

    #[test]
    fn the_problems_of_a_file_are_capped() {
        let stray = serde_json::to_string(&vec!["text"; 10_000]).unwrap();
        assert_eq!(reload(&mut Catalog::default(), &[("f", stray)]).1, MAX_PROBLEMS_PER_FILE + 1);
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
