//! A document as it was written. Every scalar is kept as text, and every node has its line number.

/// One node of a document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    /// The node's line, counted from 1, or 0 if it came from no file. For the value of a field,
    /// this is the line of the field's name.
    pub line: u64,
    /// The node's contents.
    pub shape: Shape,
}

/// The contents of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A null or missing value.
    Null,
    /// A string, number or boolean, as it was written.
    Text(String),
    /// A sequence.
    List(Vec<Tree>),
    /// A mapping, with its entries in their original order.
    Map(Vec<(String, Tree)>),
}

impl Tree {
    /// Returns the value of a field, if this node is a map that has the field.
    pub fn get(&self, field: &str) -> Option<&Self> {
        let Shape::Map(fields) = &self.shape else { return None };
        fields.iter().find(|(name, _)| name == field).map(|(_, value)| value)
    }

    /// Follows a path of field names, and returns the scalar at its end.
    pub fn text(&self, path: &[&str]) -> Option<&str> {
        match &path.iter().try_fold(self, |tree, field| tree.get(field))?.shape {
            Shape::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the line of a path, and the path as messages show it. A missing field gets the line
    /// of its parent.
    pub(super) fn locate(&self, path: &[String]) -> (u64, String) {
        let (mut tree, mut printed) = (self, String::new());
        for step in path {
            let next = if let Shape::List(items) = &tree.shape {
                printed = format!("{printed}[{step}]");
                step.parse().ok().and_then(|index: usize| items.get(index))
            } else {
                let dot = if printed.is_empty() { "" } else { "." };
                printed = format!("{printed}{dot}{}", step.escape_debug());
                tree.get(step)
            };
            tree = next.unwrap_or(tree);
        }
        (tree.line, printed)
    }

    /// Returns the objects in this document: the items of an array or a Kubernetes `List`, or else
    /// the document itself.
    pub(super) fn into_objects(self) -> Vec<Self> {
        let is_list = self.text(&["kind"]).is_some_and(|kind| kind.ends_with("List"));
        match self.shape {
            Shape::Null => Vec::new(),
            Shape::List(items) => items,
            Shape::Map(fields) if is_list && self.get("items").is_some() => {
                let items = fields.into_iter().filter(|(name, _)| name == "items");
                items.flat_map(|(_, items)| items.into_objects()).collect()
            }
            _ => vec![self],
        }
    }
}

/// Converts JSON that came from no file, so every line is 0.
impl From<serde_json::Value> for Tree {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value;
        let shape = match json {
            Value::Null => Shape::Null,
            Value::String(text) => Shape::Text(text),
            Value::Bool(_) | Value::Number(_) => Shape::Text(json.to_string()),
            Value::Array(items) => Shape::List(items.into_iter().map(Self::from).collect()),
            Value::Object(fields) => {
                Shape::Map(fields.into_iter().map(|(name, value)| (name, value.into())).collect())
            }
        };
        Self { line: 0, shape }
    }
}
