//! The input of [`Client::claim`](crate::Client::claim), which serves `set`, `unset` and `apply`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use cgwarden_model::{document::Problem, policy::typed_rules, setting::State};
use cgwarden_proto::admin::Change;

use crate::files;

/// A change to one manager's claims. Files have their cgroup v2 names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimEdit {
    /// Claims these values, and keeps the manager's other claims.
    Set(BTreeMap<String, String>),
    /// Releases the claims on these files.
    Unset(Vec<String>),
    /// Claims these values, and releases the manager's other claims.
    Apply(BTreeMap<String, String>),
}

/// The options of a [`ClaimEdit`].
#[derive(Clone, Debug, Default)]
pub struct ClaimOptions {
    /// Whether to take over settings that another manager claims with a different value.
    pub force_conflicts: bool,
    /// How long the claims last. Without it they last until they are released.
    pub ttl: Option<Duration>,
    /// Whether to raise the pod's limit by as much as the container's.
    pub with_pod: bool,
    /// The reason that `explain` and the history show.
    pub reason: Option<String>,
    /// Whether the agent only reports what would change.
    pub dry_run: bool,
}

/// Why the input of `apply` cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ValuesError {
    /// The directory contains no documents.
    #[error("{0} has no YAML or JSON file")]
    NoFiles(PathBuf),
    /// The named file contains no documents.
    #[error("{0} is empty; {{}} releases all of a manager's claims")]
    EmptyFile(String),
    /// A file cannot be read, or is not a map from file names to values.
    #[error("{}", .problem.in_file(.origin))]
    Document {
        /// The file's path.
        origin: String,
        /// What is wrong with the file.
        problem: Problem,
    },
    /// An entry is invalid, or repeats an earlier one.
    #[error("{origin}:{line}: {message}")]
    Entry {
        /// The file's path.
        origin: String,
        /// The line of the entry.
        line: u64,
        /// What is wrong with the entry.
        message: String,
    },
}

impl ClaimEdit {
    /// Builds a [`Self::Set`] from file names and values. A file that has a line for each device
    /// can be named once for each device.
    pub fn set(assignments: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut values = BTreeMap::<String, String>::new();
        for (name, value) in assignments {
            values
                .entry(name)
                .and_modify(|lines| *lines = format!("{lines}\n{value}"))
                .or_insert(value);
        }
        Self::Set(values)
    }

    /// Builds a [`Self::Apply`] from a file, a directory, or standard input if the path is `-`.
    ///
    /// An empty file or directory is an error. A failed export leaves one behind, and applying it
    /// would release every claim.
    pub fn apply_from(path: &Path) -> Result<Self, ValuesError> {
        let files = files::load_path(path);
        if files.is_empty() {
            return Err(ValuesError::NoFiles(path.into()));
        }
        let mut values = BTreeMap::new();
        for file in files {
            if file.documents.is_empty() {
                return Err(ValuesError::EmptyFile(file.origin));
            }
            let bad_document =
                |problem| ValuesError::Document { origin: file.origin.clone(), problem };
            for document in file.documents {
                let tree = document.map_err(bad_document)?;
                for (name, value) in
                    tree.read::<BTreeMap<String, String>>().map_err(bad_document)?
                {
                    let line = tree.get(&name).map_or(tree.line, |field| field.line);
                    let bad_entry =
                        |message| ValuesError::Entry { origin: file.origin.clone(), line, message };
                    typed_rules(&name, &value).map_err(|invalid| bad_entry(invalid.0))?;
                    if values.contains_key(&name) {
                        return Err(bad_entry(format!("{name} is set twice")));
                    }
                    values.insert(name, value);
                }
            }
        }
        Ok(Self::Apply(values))
    }
}

/// The agent recorded a claim, but the kernel or a rule refuses one of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the claim stands, but a value is refused; unset releases it")]
pub struct ValueRefused;

/// Checks that none of the changes that a claim caused was refused.
pub fn ensure_accepted(changes: &[Change]) -> Result<(), ValueRefused> {
    if changes.iter().any(|change| change.state == State::Refused.name()) {
        return Err(ValueRefused);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(text: &str) -> Result<ClaimEdit, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let name = file.path().to_str().unwrap();
        ClaimEdit::apply_from(file.path()).map_err(|error| error.to_string().replace(name, "f"))
    }

    #[test]
    fn a_file_that_is_set_for_two_devices_gets_two_lines() {
        let assignments = ["8:0 rbps=2", "8:16 rbps=4"].map(|line| ("io.max".into(), line.into()));
        let values = [("io.max".into(), "8:0 rbps=2\n8:16 rbps=4".into())];
        assert_eq!(ClaimEdit::set(assignments), ClaimEdit::Set(values.into()));
    }

    #[test]
    fn only_an_explicit_empty_map_releases_every_claim() {
        assert_eq!(apply("{}"), Ok(ClaimEdit::Apply(BTreeMap::new())));
        assert_eq!(apply("").unwrap_err(), "f is empty; {} releases all of a manager's claims");
    }

    #[test]
    fn a_bad_entry_is_reported_with_its_line() {
        assert_eq!(
            apply("pids.max: 1\n---\npids.max: 2").unwrap_err(),
            "f:3: pids.max is set twice"
        );
        assert!(apply("pids.max: 1\nmemory.max: 5m").unwrap_err().starts_with("f:2: memory.max: "));
    }
}
