//! How large documents are once their aliases are expanded, and how large they may be.

use std::ops::Add;

use super::{
    problem::Problem,
    tree::{Shape, Tree},
};

/// The size of documents in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The number of scalars, lists and maps.
    pub values: usize,
    /// The length of all names and scalars.
    pub bytes: usize,
}

impl Size {
    /// The most that one file may hold.
    pub const MAX_FILE: Self = Self { values: 50_000, bytes: 2 << 20 };
    /// The most that all documents may hold together.
    pub const MAX_TOTAL: Self = Self { values: 150_000, bytes: 4 << 20 };

    /// Returns whether neither measure exceeds the limit's.
    pub fn fits_in(self, limit: Self) -> bool {
        self.values <= limit.values && self.bytes <= limit.bytes
    }

    /// Returns the problem of a document that goes beyond [`Self::MAX_TOTAL`].
    pub fn total_exceeded() -> Problem {
        let Self { values, bytes } = Self::MAX_TOTAL;
        Problem::new(format!(
            "all documents together may have {values} values and {} MiB of text, aliases expanded",
            bytes >> 20
        ))
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { values: self.values + other.values, bytes: self.bytes + other.bytes }
    }
}

impl Tree {
    /// Returns the size of this node and all below it.
    pub fn size(&self) -> Size {
        let own = Size { values: 1, bytes: 0 };
        match &self.shape {
            Shape::Null => own,
            Shape::Text(text) => Size { bytes: text.len(), ..own },
            Shape::List(items) => items.iter().fold(own, |sum, item| sum + item.size()),
            Shape::Map(fields) => fields.iter().fold(own, |sum, (name, value)| {
                sum + Size { values: 0, bytes: name.len() } + value.size()
            }),
        }
    }
}
