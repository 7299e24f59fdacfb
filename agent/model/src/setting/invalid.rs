//! The error for an invalid name or value, and helpers for its message.

use std::fmt;

/// The reason why a text is not a valid name or value. The message quotes the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// Creates the message `"text" is not <expected>`.
    pub fn new(text: &str, expected: impl fmt::Display) -> Self {
        Self(format!("{} is not {expected}", quote(text)))
    }
}

/// Quotes untrusted text for a message. Escapes control characters, and cuts the text at 200
/// characters.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Returns the candidate that is most similar to `typo`.
pub fn nearest<S: AsRef<str>>(typo: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let typo: String = typo.to_lowercase().chars().take(200).collect();
    candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typo, &name.as_ref().to_lowercase()), name))
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|(_, name)| name)
}
