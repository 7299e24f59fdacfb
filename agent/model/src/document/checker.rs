//! Collects the problems of a document while it is validated.

use std::fmt;

use serde::de::DeserializeOwned;

use super::{Problem, Tree};

/// A document's problems beyond this many are not recorded, and neither are its notes.
const MAX_PROBLEMS: usize = 100;

/// Collects every problem of one document, each with its line and field.
pub struct Checker<'a> {
    tree: &'a Tree,
    path: Vec<String>,
    problems: Vec<Problem>,
    /// Warnings, which do not keep the document from loading.
    pub notes: Vec<Problem>,
}

impl<'a> Checker<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, path: Vec::new(), problems: Vec::new(), notes: Vec::new() }
    }

    /// Runs `check` inside a field, or inside the list item with that index.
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

    /// Returns the value of a result. An error is recorded against the field `step`.
    pub fn take<T>(
        &mut self,
        step: impl fmt::Display,
        result: Result<T, impl fmt::Display>,
    ) -> Option<T> {
        result.map_err(|error| self.refuse(step, error)).ok()
    }

    /// Records an error against the field `step`.
    pub fn refuse(&mut self, step: impl fmt::Display, message: impl fmt::Display) {
        if self.problems.len() < MAX_PROBLEMS {
            let problem = self.problem_at(step, message);
            self.problems.push(problem);
        }
    }

    /// Records a warning against the field `step`.
    pub fn note(&mut self, step: impl fmt::Display, message: impl fmt::Display) {
        if self.notes.len() < MAX_PROBLEMS {
            let note = self.problem_at(step, message);
            self.notes.push(note);
        }
    }

    /// Returns the node that is being checked, as it was written.
    pub fn written(&self) -> Option<&'a Tree> {
        self.path.iter().try_fold(self.tree, |tree, field| tree.get(field))
    }

    /// Forgets the errors, so that [`Self::finish`] accepts whatever could be built.
    pub fn overlook_problems(&mut self) {
        self.problems.clear();
    }

    fn problem_at(&mut self, step: impl fmt::Display, message: impl fmt::Display) -> Problem {
        let (line, field) = self.within(step, |checker| checker.tree.locate(&checker.path));
        Problem { field: Some(field), ..Problem::new(message) }.at_line(line)
    }

    /// Deserializes the whole document. If that fails, the error is recorded.
    pub fn read<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.tree.read().map_err(|problem| self.problems.push(problem)).ok()
    }

    /// Returns the value if no error was recorded. `value` may be `None` only after an error.
    pub fn finish<T>(self, value: Option<T>) -> Result<T, Vec<Problem>> {
        match value {
            Some(value) if self.problems.is_empty() => Ok(value),
            _ => Err(self.problems),
        }
    }
}
