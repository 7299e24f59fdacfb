//! Parses annotations whose value is JSON, and words the warning for one that is malformed.

use serde::de::DeserializeOwned;

use crate::{
    document::{Problem, Tree},
    setting::quote,
};

/// Parses an annotation's JSON. It goes through a [`Tree`], so that numbers and strings are
/// interchangeable.
pub(super) fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Problem> {
    match serde_json::from_str(text).map_err(Problem::new)? {
        serde_json::Value::Null => Ok(T::default()),
        json => Tree::from(json).read(),
    }
}

/// Returns the warning for an annotation that is ignored.
pub(super) fn ignored(name: &str, why: impl std::fmt::Display) -> String {
    format!("the annotation {} is ignored: {why}", quote(name))
}
