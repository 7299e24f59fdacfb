//! YAML and JSON files as trees that know their lines, and typed values from those. No I/O.

mod de;
mod text;
mod tree;

use std::fmt;

use serde::Serialize;

pub use self::{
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
}

impl<'a> Checker<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, path: Vec::new(), problems: Vec::new() }
    }

    /// Runs `check` on a field, or on the item of a list with that index.
    pub fn within<T>(&mut self, step: impl fmt::Display, check: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step.to_string());
        let result = check(self);
        self.path.pop();
        result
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
        self.within(step, |checker| {
            let (line, field) = checker.tree.locate(&checker.path);
            checker
                .problems
                .push(Problem { field: Some(field), ..Problem::new(message) }.at_line(line));
        });
    }

    pub fn finish<T>(self, value: T) -> Result<T, Vec<Problem>> {
        if self.problems.is_empty() { Ok(value) } else { Err(self.problems) }
    }
}
