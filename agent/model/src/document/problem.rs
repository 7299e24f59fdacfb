//! An error or a warning about a document, with its position.

use std::fmt;

use serde::Serialize;

/// An error or a warning about a document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// The line in the file, counted from 1. It is `None` for an object from the cluster.
    pub line: Option<u64>,
    /// The path of the field, such as `spec.container.memory.high`.
    pub field: Option<String>,
    /// What is wrong.
    pub message: String,
}

impl Problem {
    /// Creates a problem that has no position yet.
    pub fn new(message: impl fmt::Display) -> Self {
        Self { line: None, field: None, message: message.to_string() }
    }

    /// Sets the line, unless the problem already has one. Line 0 means that the line is unknown.
    #[must_use]
    pub fn at_line(self, line: u64) -> Self {
        Self { line: self.line.or(Some(line).filter(|line| *line > 0)), ..self }
    }

    /// Formats the problem as `file:line: field: message`.
    pub fn in_file(&self, file: &str) -> String {
        match self.line {
            Some(line) => format!("{file}:{line}: {self}"),
            None => format!("{file}: {self}"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.field.iter().try_for_each(|field| write!(f, "{field}: "))?;
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}
