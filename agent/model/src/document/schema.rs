//! Validates a document against a schema. Like the API server, it reports every problem and not
//! only the first.

use serde_json::{Map, Value};

use super::{
    Checker,
    tree::{Shape, Tree},
};
use crate::setting::{Invalid, nearest};

/// The type and constraints of one node of a document.
#[derive(Clone, Copy)]
pub enum Schema {
    /// A string that passes the predicate. The text describes a valid string in error messages.
    Text(fn(&str) -> bool, &'static str),
    /// An integer within these inclusive bounds.
    Integer(i64, i64),
    /// A boolean.
    Flag,
    /// A list whose items all have this schema.
    List(&'static Self),
    /// An object whose unknown fields are dropped with a warning.
    Object(&'static [Field]),
    /// An object whose unknown fields are kept as they are.
    Open(&'static [Field]),
    /// A map with arbitrary keys, whose values all have this schema.
    Map(&'static Self),
}

/// The name and schema of one field of an object.
#[derive(Clone, Copy)]
pub enum Field {
    /// A field that must be present and not null.
    Required(&'static str, Schema),
    /// A field that may be absent. Null counts as absent.
    Optional(&'static str, Schema),
    /// A field that may be absent. Null is kept as a value.
    Nullable(&'static str, Schema),
}

impl Field {
    fn parts(self) -> (&'static str, Schema) {
        let (Self::Required(name, schema)
        | Self::Optional(name, schema)
        | Self::Nullable(name, schema)) = self;
        (name, schema)
    }
}

impl Checker<'_> {
    /// Converts the field `step` to JSON of the schema's types. Parts that do not fit are reported
    /// and left out.
    pub fn conform(&mut self, step: &str, tree: &Tree, schema: Schema) -> Option<Value> {
        let typed = match (schema, &tree.shape) {
            (Schema::Text(fits, what), _) => {
                tree.read::<String>().map_err(|problem| problem.message).and_then(|text| {
                    if fits(&text) { Ok(text.into()) } else { Err(Invalid::new(&text, what).0) }
                })
            }
            (Schema::Integer(min, max), _) => {
                let number = tree.read::<i64>().ok().filter(|number| (min..=max).contains(number));
                let bound = if max == i64::MAX { "or more".into() } else { format!("to {max}") };
                number
                    .map(Into::into)
                    .ok_or_else(|| format!("must be a whole number, {min} {bound}"))
            }
            (Schema::Flag, _) => {
                tree.read::<bool>().map(Into::into).map_err(|problem| problem.message)
            }
            (Schema::List(item), Shape::List(items)) => Ok(self.within(step, |checker| {
                // Replace a bad item with null, so that the other items keep their indexes.
                let typed = |(index, tree): (usize, _)| {
                    checker.conform(&index.to_string(), tree, *item).unwrap_or_default()
                };
                items.iter().enumerate().map(typed).collect()
            })),
            (Schema::Map(value), Shape::Map(given)) => Ok(self.within(step, |checker| {
                let typed = |(name, tree): &(String, _)| {
                    Some((name.clone(), checker.conform(name, tree, *value)?))
                };
                Value::Object(given.iter().filter_map(typed).collect())
            })),
            (Schema::Object(fields) | Schema::Open(fields), Shape::Map(given)) => {
                let is_open = matches!(schema, Schema::Open(_));
                Ok(self.within(step, |checker| checker.fields(given, fields, is_open)).into())
            }
            (Schema::List(_), _) => Err("expected a list".into()),
            _ => Err("expected a map".into()),
        };
        self.take(step, typed)
    }

    fn fields(
        &mut self,
        given: &[(String, Tree)],
        fields: &[Field],
        is_open: bool,
    ) -> Map<String, Value> {
        let mut typed = Map::new();
        for field in fields {
            let (name, schema) = field.parts();
            match (given.iter().find(|(known, _)| known == name).map(|(_, tree)| tree), field) {
                (Some(tree), _) if tree.shape != Shape::Null => {
                    typed.extend(self.conform(name, tree, schema).map(|value| (name.into(), value)))
                }
                (Some(_), Field::Nullable(..)) => drop(typed.insert(name.into(), Value::Null)),
                (_, Field::Required(..)) => self.refuse(name, "is required"),
                _ => {}
            }
        }
        let names = || fields.iter().map(|field| field.parts().0);
        for (name, tree) in given.iter().filter(|(name, _)| names().all(|known| known != name)) {
            if is_open {
                typed.insert(name.clone(), tree.read().unwrap_or_default());
            } else {
                let hint = nearest(name, names()).unwrap_or_default();
                self.note(name, format!("is unknown, and ignored; did you mean {hint}?"));
            }
        }
        typed
    }
}
