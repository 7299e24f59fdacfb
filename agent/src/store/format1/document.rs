//! The stored form of documents, and of approved versions of policies.

use std::sync::Arc;

use cgwarden_model::{
    document::{Shape, Tree},
    policy::{Stored, Version},
};
use serde::{Deserialize, Serialize};

use super::value::convert;

/// One entry of `policies` in the `meta` table.
#[derive(Serialize, Deserialize)]
pub struct DocumentRecord {
    origin: String,
    document: TreeRecord,
}

impl From<&Stored> for DocumentRecord {
    fn from(Stored { origin, document }: &Stored) -> Self {
        Self { origin: origin.clone(), document: (&**document).into() }
    }
}

impl From<DocumentRecord> for Stored {
    fn from(DocumentRecord { origin, document }: DocumentRecord) -> Self {
        Self { origin, document: Arc::new(document.into()) }
    }
}

/// A version of a policy, which is stored as its document and compiled again when it is read.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "TreeRecord", try_from = "TreeRecord")]
pub struct VersionRecord(pub Version);

impl From<VersionRecord> for TreeRecord {
    fn from(record: VersionRecord) -> Self {
        Self::from(&**record.0.document())
    }
}

impl TryFrom<TreeRecord> for VersionRecord {
    type Error = &'static str;

    fn try_from(record: TreeRecord) -> Result<Self, Self::Error> {
        Version::try_from(Arc::new(Tree::from(record))).map(Self)
    }
}

#[derive(Serialize, Deserialize)]
struct TreeRecord {
    line: u64,
    shape: ShapeRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ShapeRecord {
    Null,
    Text(String),
    List(Vec<TreeRecord>),
    Map(Vec<(String, TreeRecord)>),
}

impl From<&Tree> for TreeRecord {
    fn from(Tree { line, shape }: &Tree) -> Self {
        let shape = match shape {
            Shape::Null => ShapeRecord::Null,
            Shape::Text(text) => ShapeRecord::Text(text.clone()),
            Shape::List(items) => ShapeRecord::List(convert(items)),
            Shape::Map(fields) => ShapeRecord::Map(
                fields.iter().map(|(name, tree)| (name.clone(), tree.into())).collect(),
            ),
        };
        Self { line: *line, shape }
    }
}

impl From<TreeRecord> for Tree {
    fn from(TreeRecord { line, shape }: TreeRecord) -> Self {
        let shape = match shape {
            ShapeRecord::Null => Shape::Null,
            ShapeRecord::Text(text) => Shape::Text(text),
            ShapeRecord::List(items) => Shape::List(convert(items)),
            ShapeRecord::Map(fields) => {
                Shape::Map(fields.into_iter().map(|(name, tree)| (name, tree.into())).collect())
            }
        };
        Self { line, shape }
    }
}
