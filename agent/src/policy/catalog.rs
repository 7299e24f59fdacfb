//! The policies in force: the last good version of each.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Policy;
use crate::document::{Problem, Tree};

/// What one file held when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// The file's path.
    pub origin: String,
    pub documents: Vec<Result<Tree, Problem>>,
}

/// A good document, kept so that a broken edit is survived across a restart too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    pub origin: String,
    pub document: Tree,
}

impl From<Stored> for Loaded {
    fn from(Stored { origin, document }: Stored) -> Self {
        Self { origin, documents: vec![Ok(document)] }
    }
}

/// The policies in force.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    sources: BTreeMap<Arc<str>, Stored>,
    /// The lowest claim first.
    policies: Vec<Arc<Policy>>,
}

impl Catalog {
    pub fn restore(stored: Vec<Stored>) -> Self {
        Self::default().reloaded(stored.into_iter().map(Loaded::from).collect()).0
    }

    /// The catalog that these files make, and their problems by origin.
    pub fn reloaded(&self, files: Vec<Loaded>) -> (Self, Vec<(String, Problem)>) {
        let mut next = Self::default();
        let mut problems = Vec::new();
        let (mut broken_names, mut broken_origins) = (Vec::new(), Vec::new());
        for Loaded { origin, documents } in files {
            for document in documents {
                let name = document.as_ref().ok().and_then(|tree| tree.text(&["metadata", "name"]));
                let known = name.and_then(|name| self.sources.get_key_value(name));
                let known = known.map(|(name, _)| Arc::clone(name));
                let added = document
                    .map_err(|problem| vec![problem])
                    .and_then(|tree| next.add(&origin, tree));
                let Err(found) = added else { continue };
                problems.extend(found.into_iter().map(|problem| (origin.clone(), problem)));
                match known {
                    Some(name) => broken_names.push(name),
                    // It may be any policy that this file held, with its name unreadable or mistyped.
                    None => broken_origins.push(origin.clone()),
                }
            }
        }
        for policy in &self.policies {
            let stored = &self.sources[&policy.name];
            let broken =
                broken_names.contains(&policy.name) || broken_origins.contains(&stored.origin);
            if broken && !next.sources.contains_key(&policy.name) {
                next.sources.insert(Arc::clone(&policy.name), stored.clone());
                next.policies.push(Arc::clone(policy));
            }
        }
        next.sort();
        (next, problems)
    }

    /// This catalog with another's policies added, in place of those of the same name.
    pub fn overlaid(&self, other: &Self) -> Self {
        let kept = self.policies.iter().filter(|policy| !other.sources.contains_key(&policy.name));
        let mut all = Self {
            sources: self.sources.clone(),
            policies: kept.chain(&other.policies).cloned().collect(),
        };
        all.sources.extend(other.sources.clone());
        all.sort();
        all
    }

    fn sort(&mut self) {
        self.policies.sort_by(|a, b| (a.priority, &a.name).cmp(&(b.priority, &b.name)));
    }

    fn add(&mut self, origin: &str, document: Tree) -> Result<(), Vec<Problem>> {
        let policy = Policy::compile(&document)?;
        if let Some(first) = self.sources.get(&policy.name) {
            let message = format!("policy {} is already defined in {}", policy.name, first.origin);
            return Err(vec![Problem::new(message).at_line(document.line)]);
        }
        self.sources
            .insert(Arc::clone(&policy.name), Stored { origin: origin.to_owned(), document });
        self.policies.push(Arc::new(policy));
        Ok(())
    }

    /// The lowest claim first.
    pub fn policies(&self) -> &[Arc<Policy>] {
        &self.policies
    }

    /// The devices that the policies name.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.policies.iter().flat_map(|policy| policy.devices())
    }

    pub fn stored(&self) -> impl Iterator<Item = &Stored> {
        self.sources.values()
    }
}

#[cfg(test)]
impl Catalog {
    pub fn example(policies: impl Iterator<Item = Policy>) -> Self {
        let mut catalog = Self { policies: policies.map(Arc::new).collect(), ..Self::default() };
        catalog.sort();
        catalog
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::parse;

    fn policy(name: &str, priority: &str) -> String {
        format!(
            "---\napiVersion: cgwarden.io/v1alpha1\nkind: CgroupPolicy\nmetadata: {{name: {name}}}\nspec: {{selector: {{}}, priority: {priority}}}\n"
        )
    }

    fn reload(catalog: &mut Catalog, files: &[(&str, String)]) -> (String, usize) {
        let load = |(origin, text): &(&str, String)| Loaded {
            origin: (*origin).into(),
            documents: parse(text.as_bytes()),
        };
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
}
