//! Renders the result of `check`.

use super::plain;
use crate::check::{Document, Report};

/// Renders one line for each valid document, then the notes, and then the errors.
pub fn check(report: &Report) -> String {
    let valid = report
        .documents
        .iter()
        .map(|Document { file, kind, name, .. }| format!("{file}: {kind} {name} is valid"));
    let invalid = report.errors.iter().map(|finding| finding.problem.in_file(&finding.file));
    let notes = report
        .notes
        .iter()
        .map(|finding| format!("Note: {}", finding.problem.in_file(&finding.file)));
    let mut lines: Vec<_> = valid.chain(notes).chain(invalid).collect();
    if lines.is_empty() {
        lines.push("No documents were found.".into());
    }
    lines.iter().map(|line| plain(line) + "\n").collect()
}
