//! Typed cgroup values: parse, print, compare, and convert from CRI. No I/O.
//!
//! Claims always use the names of cgroup v2. [`v1`] turns them into the files of a v1 hierarchy.

mod cpu;
mod cpuset;
mod file;
mod hugetlb;
mod io;
mod limit;
mod node;
mod quantity;
mod readable;
mod resources;
mod status;
pub mod systemd;
pub mod v1;
mod value;

use std::fmt;

use litemap::LiteMap;
use serde::{Deserialize, Serialize};

pub use self::{
    cpu::{Bandwidth, Curve, DEFAULT_PERIOD, MIN_QUOTA, PERIODS, WEIGHTS, shares_for},
    cpuset::IdSet,
    file::{Controller, File},
    hugetlb::PageSize,
    io::Device,
    limit::{Limit, Units},
    node::Node,
    quantity::Quantity,
    resources::{Refusals, Resources},
    status::{State, Status},
    value::{Reading, Value},
};

/// A cgroup has few settings, and a B-tree would keep room for eleven in each of its maps.
pub type BySetting<T> = LiteMap<Key, T>;
pub type Settings = BySetting<Value>;

/// Why a text is no valid name or value. The message quotes the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// `"text" is not <expected>`, with a long text cut short.
    pub fn new(text: &str, expected: impl fmt::Display) -> Self {
        Self(format!("{} is not {expected}", quote(text)))
    }
}

/// Outside text, made safe and short enough for a message.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The candidate that `typo` most resembles.
pub fn nearest<S: AsRef<str>>(typo: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let typo: String = typo.to_lowercase().chars().take(200).collect();
    candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typo, &name.as_ref().to_lowercase()), name))
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|(_, name)| name)
}

/// One setting: a cgroup file, or one line of a file that has a line for each device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key {
    pub file: File,
    /// The first word of the line.
    pub line: Option<Box<str>>,
}

impl Key {
    pub fn with_line(file: File, line: &str) -> Self {
        Self { file, line: Some(line.into()) }
    }

    /// The same line of another file.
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
