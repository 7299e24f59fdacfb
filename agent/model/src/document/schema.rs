//! Checks a document against a schema as the API server does: all of it, whatever is wrong first.

use serde_json::{Map, Value};

use super::{
    Checker,
    tree::{Shape, Tree},
};
use crate::setting::{Invalid, nearest};

/// What a node must be.
#[derive(Clone, Copy)]
pub enum Schema {
    /// With a test, and what to call a text that passes it.
    Text(fn(&str) -> bool, &'static str),
    Integer(i64, i64),
    Flag,
    List(&'static Self),
    /// Unknown fields are dropped, with a note.
    Object(&'static [Field]),
    /// Unknown fields are kept as they are.
    Open(&'static [Field]),
    /// Any names, each with such a value.
    Map(&'static Self),
}

#[derive(Clone, Copy)]
pub enum Field {
    Required(&'static str, Schema),
    /// Null counts as absent.
    Optional(&'static str, Schema),
    /// Null is kept.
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
    /// The field `step`, typed by its schema, without the parts that do not fit.
    pub fn conform(&mut self, step: &str, tree: &Tree, schema: Schema) -> Option<Value> {
        let typed = match (schema, &tree.shape) {
            (Schema::Text(fits, what), _) => {
                tree.read::<String>().map_err(|problem| problem.message).and_then(|text| {
                    if fits(&text) { Ok(text.into()) } else { Err(Invalid::new(&text, what).0) }
                })
            }
            (Schema::Integer(least, most), _) => {
                let number =
                    tree.read::<i64>().ok().filter(|number| (least..=most).contains(number));
                let bound = if most == i64::MAX { "or more".into() } else { format!("to {most}") };
                number
                    .map(Into::into)
                    .ok_or_else(|| format!("must be a whole number, {least} {bound}"))
            }
            (Schema::Flag, _) => {
                tree.read::<bool>().map(Into::into).map_err(|problem| problem.message)
            }
            (Schema::List(item), Shape::List(items)) => Ok(self.within(step, |checker| {
                // A bad item stays as null, so that the others keep their index.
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
