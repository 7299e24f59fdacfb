//! A cell for a stored field, which notices when its value changes.

use std::ops::Deref;

/// A value that is stored in the database. It can be read freely, but it can only be changed
/// through methods that remember the change.
#[derive(Debug, Default)]
pub struct Persisted<T> {
    value: T,
    is_unsaved: bool,
}

impl<T: PartialEq> Persisted<T> {
    /// Wraps a value that the database already has.
    pub fn saved(value: T) -> Self {
        Self { value, is_unsaved: false }
    }

    /// Replaces the value. An equal value does not count as a change.
    pub fn set(&mut self, value: T) {
        self.is_unsaved |= self.value != value;
        self.value = value;
    }

    /// Returns whether the value has changed since the last call.
    pub(super) fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.is_unsaved)
    }

    pub(super) fn is_unsaved(&self) -> bool {
        self.is_unsaved
    }
}

impl<T> Deref for Persisted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
