//! YAML and JSON files as trees that know their lines, and typed values from those. No I/O.

mod de;
mod schema;
mod text;
mod tree;

use std::fmt;

use serde::{Serialize, de::DeserializeOwned};

pub use self::{
    schema::{Field, Schema},
    text::{MAX_FILE_BYTES, parse},
    tree::Tree,
};

/// Something wrong with a document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub line: Option<u64>,
    /// Where in the document, such as `spec.container.memory.high`.
    pub field: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { line: None, field: None, message: message.to_string() }
    }

    pub fn at_line(self, line: u64) -> Self {
        Self { line: self.line.or(Some(line).filter(|line| *line > 0)), ..self }
    }

    /// As one line that starts with the name of the file.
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

/// Collects everything that is wrong with one document, each with its line.
pub struct Checker<'a> {
    tree: &'a Tree,
    path: Vec<String>,
    problems: Vec<Problem>,
    /// What is odd, but does not keep the document from loading.
    pub notes: Vec<Problem>,
}

impl<'a> Checker<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, path: Vec::new(), problems: Vec::new(), notes: Vec::new() }
    }

    /// Runs `check` on a field, or on the item of a list with that index.
    pub fn within<T>(&mut self, step: impl fmt::Display, check: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step.to_string());
        let result = check(self);
        self.path.pop();
        result
    }

    /// Runs `check` on one item of the list in a field.
    pub fn item<T>(&mut self, field: &str, index: usize, check: impl FnOnce(&mut Self) -> T) -> T {
        self.within(field, |checker| checker.within(index, check))
    }

    /// The value, or nothing once its error is noted against the field `step`.
    pub fn take<T>(
        &mut self,
        step: impl fmt::Display,
        result: Result<T, impl fmt::Display>,
    ) -> Option<T> {
        result.map_err(|error| self.refuse(step, error)).ok()
    }

    pub fn refuse(&mut self, step: impl fmt::Display, message: impl fmt::Display) {
        let problem = self.placed(step, message);
        self.problems.push(problem);
    }

    pub fn note(&mut self, step: impl fmt::Display, message: impl fmt::Display) {
        let note = self.placed(step, message);
        self.notes.push(note);
    }

    fn placed(&mut self, step: impl fmt::Display, message: impl fmt::Display) -> Problem {
        let (line, field) = self.within(step, |checker| checker.tree.locate(&checker.path));
        Problem { field: Some(field), ..Problem::new(message) }.at_line(line)
    }

    /// The whole document as a `T`, or nothing once the reason is noted.
    pub fn read<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.tree.read().map_err(|problem| self.problems.push(problem)).ok()
    }

    /// `value` may only be missing if something was refused.
    pub fn finish<T>(self, value: Option<T>) -> Result<T, Vec<Problem>> {
        value.filter(|_| self.problems.is_empty()).ok_or(self.problems)
    }
}
