//! Validates policy files. This needs no agent.

use std::path::PathBuf;

use cgwarden_model::{
    document::Problem,
    policy::{Catalog, Loaded, Object},
};
use serde::Serialize;

use crate::files;

/// The result of validating files. Its JSON form is the output of `cgwarden check -o json`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether there are no errors.
    pub valid: bool,
    /// The valid documents, sorted by file and line.
    pub documents: Vec<Document>,
    /// The problems that keep a document from loading.
    pub errors: Vec<Finding>,
    /// Warnings about the valid documents.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Finding>,
}

/// A valid document.
#[derive(Clone, Debug, Serialize)]
pub struct Document {
    /// The path of its file.
    pub file: String,
    /// The line on which it starts.
    pub line: u64,
    /// Its Kubernetes kind, such as `CgroupPolicy`.
    pub kind: &'static str,
    /// Its `metadata.name`.
    pub name: String,
    /// For a `KubeDirectorApp`, its spec with the defaults filled in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<serde_json::Value>,
}

/// An error or a warning in a file.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The path of the file.
    pub file: String,
    /// What is wrong, and where in the file.
    #[serde(flatten)]
    pub problem: Problem,
}

/// Validates files and directories together, as the agent would load them. `-` is standard input.
pub fn check(paths: &[PathBuf]) -> Report {
    Report::new(paths.iter().flat_map(|path| files::load_path(path)).collect())
}

impl Report {
    /// Validates files that are already parsed.
    pub fn new(files: Vec<Loaded>) -> Self {
        let (catalog, problems) = Catalog::default().reloaded(files);
        let (mut documents, mut notes) = (Vec::new(), Vec::new());
        for (id, entry) in catalog.entries() {
            let file = &entry.stored.origin;
            documents.push(Document {
                file: file.clone(),
                line: entry.stored.document.line,
                kind: id.kind.name(),
                name: id.name.to_string(),
                spec: if let Object::App(app) = &entry.object {
                    Some(app.spec.clone())
                } else {
                    None
                },
            });
            for problem in &entry.notes {
                notes.push(Finding { file: file.clone(), problem: problem.clone() });
            }
        }
        documents.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        let errors: Vec<_> =
            problems.into_iter().map(|(file, problem)| Finding { file, problem }).collect();
        Self { valid: errors.is_empty(), documents, errors, notes }
    }
}
