//! `cgwarden check`

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use cgwarden_model::{
    document::Problem,
    policy::{Catalog, Loaded, Object},
};
use serde::Serialize;

use super::output::{Output, Stdout, plain, print_json};
use crate::source::files;

#[derive(Debug, clap::Args)]
pub struct Check {
    /// Files or directories; - is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report<'a> {
    valid: bool,
    documents: Vec<Document<'a>>,
    errors: Vec<Finding<'a>>,
    /// What is odd about the valid ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<Finding<'a>>,
}

#[derive(Serialize)]
struct Document<'a> {
    file: &'a str,
    line: u64,
    kind: &'a str,
    name: &'a str,
    /// An app's, with its defaults filled in.
    #[serde(skip_serializing_if = "Option::is_none")]
    spec: Option<&'a serde_json::Value>,
}

#[derive(Serialize)]
struct Finding<'a> {
    file: &'a str,
    #[serde(flatten)]
    problem: &'a Problem,
}

impl Check {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (catalog, problems) =
            Catalog::default().reloaded(self.paths.iter().flat_map(|path| load(path)).collect());
        let documents = catalog.entries().map(|(id, entry)| Document {
            file: &entry.stored.origin,
            line: entry.stored.document.line,
            kind: id.kind.name(),
            name: &id.name,
            spec: if let Object::App(app) = &entry.object { Some(&app.spec) } else { None },
        });
        let notes = catalog.entries().flat_map(|(_, entry)| {
            entry.notes.iter().map(|problem| Finding { file: &entry.stored.origin, problem })
        });
        let errors = problems.iter().map(|(file, problem)| Finding { file, problem }).collect();
        let mut report = Report {
            valid: problems.is_empty(),
            documents: documents.collect(),
            errors,
            notes: notes.collect(),
        };
        report.documents.sort_by_key(|document| (document.file, document.line));
        if self.output.is_json() { print_json(&report) } else { print(&report) }?;
        Ok(if report.valid { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

pub fn load(path: &Path) -> Vec<Loaded> {
    if path == Path::new("-") {
        return vec![files::load(Path::new("(standard input)"), Ok(io::stdin()))];
    }
    match if path.is_dir() { files::list(path) } else { Ok(vec![path.into()]) } {
        Ok(paths) => paths.iter().map(|path| files::load(path, File::open(path))).collect(),
        Err(error) => vec![files::load(path, Err::<File, _>(error))],
    }
}

fn print(report: &Report<'_>) -> io::Result<()> {
    let valid = report
        .documents
        .iter()
        .map(|Document { file, kind, name, .. }| format!("{file}: {kind} {name} is valid"));
    let invalid = report.errors.iter().map(|finding| finding.problem.in_file(finding.file));
    let notes = report
        .notes
        .iter()
        .map(|finding| format!("Note: {}", finding.problem.in_file(finding.file)));
    let mut lines: Vec<_> = valid.chain(notes).chain(invalid).collect();
    if lines.is_empty() {
        lines.push("No documents were found.".into());
    }
    lines.iter().try_for_each(|line| writeln!(Stdout, "{}", plain(line)))
}
