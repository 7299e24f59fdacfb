//! The name of one setting.

use std::fmt;

use litemap::LiteMap;
use serde::{Deserialize, Serialize};

use super::{File, Invalid};

/// A map from settings to values, stored as a sorted vector. A cgroup has few settings, and a
/// `BTreeMap` would allocate room for eleven.
pub type BySetting<T> = LiteMap<Key, T>;

/// One setting: a cgroup file, or one line of a file that has a line for each device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key {
    /// The cgroup file.
    pub file: File,
    /// For a file with a line for each device, the first word of the line, such as `8:0`.
    pub line: Option<Box<str>>,
}

impl Key {
    /// Creates the key of the line that starts with the word `line`.
    pub fn with_line(file: File, line: &str) -> Self {
        Self { file, line: Some(line.into()) }
    }

    /// Returns the key of the same line in another file.
    #[must_use]
    pub fn in_file(&self, file: File) -> Self {
        Self { file, line: self.line.clone() }
    }
}

impl From<File> for Key {
    fn from(file: File) -> Self {
        Self { file, line: None }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.line {
            Some(line) => write!(f, "{} {line}", self.file),
            None => self.file.fmt(f),
        }
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for Key {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let (name, line) = match text.split_once(' ') {
            Some((name, line)) => (name, Some(line.into())),
            None => (text.as_str(), None),
        };
        let file = File::named(name).ok_or_else(|| Invalid::new(name, "a known cgroup file"))?;
        Ok(Self { file, line })
    }
}
