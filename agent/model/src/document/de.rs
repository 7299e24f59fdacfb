//! Deserializes typed values from a [`Tree`].
//!
//! The target type decides how a scalar is read, so `10` and `"10"` mean the same.

use std::fmt;

use serde::{
    Deserializer,
    de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor},
    forward_to_deserialize_any,
};

use super::{
    Problem,
    tree::{Shape, Tree},
};
use crate::setting::{nearest, quote};

impl Tree {
    /// Deserializes the document, and stops at the first problem.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        T::deserialize(self).map_err(|problem| problem.at_line(self.line))
    }

    fn expected(&self, what: &str) -> Problem {
        let found = match &self.shape {
            Shape::Null => "nothing".into(),
            Shape::Text(text) => quote(text),
            Shape::List(_) => "a list".into(),
            Shape::Map(_) => "a map".into(),
        };
        Problem::new(format!("expected {what}, found {found}"))
    }

    fn scalar<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Problem> {
        self.text(&[]).and_then(parse).ok_or_else(|| self.expected(what))
    }

    /// Gives access to a map's entries. `known` lists the fields of the target struct. A known
    /// field whose value is null counts as absent.
    fn fields(
        &self,
        known: &'static [&'static str],
    ) -> Result<impl de::MapAccess<'_, Error = Problem>, Problem> {
        let Shape::Map(fields) = &self.shape else { return Err(self.expected("a map")) };
        let given = fields
            .iter()
            .filter(|(name, value)| value.shape != Shape::Null || !known.contains(&name.as_str()));
        Ok(Fields { rest: given, current: None })
    }
}

impl Problem {
    /// Prepends `step` to the problem's field path. `tree` is the node that `step` leads to.
    fn under(self, step: &str, tree: &Tree) -> Self {
        let field = match &self.field {
            None => step.to_owned(),
            Some(rest) if rest.starts_with('[') => format!("{step}{rest}"),
            Some(rest) => format!("{step}.{rest}"),
        };
        Self { field: Some(field), ..self }.at_line(tree.line)
    }
}

impl de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        let hint = nearest(field, known).map(|name| format!("; did you mean {name}?"));
        Self::new(format!("unknown field {}{}", quote(field), hint.unwrap_or_default()))
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("{} is not one of {}", quote(variant), known.join(", ")))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("{field} is required"))
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $type:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            let what = format!("a whole number from {} to {}", <$type>::MIN, <$type>::MAX);
            let parse = |text: &str| text.trim().strip_suffix(".0").unwrap_or(text.trim()).parse().ok();
            visitor.$visit(self.scalar(&what, parse)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Tree {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.shape {
            Shape::Null => visitor.visit_unit(),
            Shape::Text(text) => visitor.visit_borrowed_str(text),
            Shape::List(_) => self.deserialize_seq(visitor),
            Shape::Map(_) => self.deserialize_map(visitor),
        }
    }

    integers! {
        deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64,
        deserialize_u8 visit_u8 u8,
        deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64,
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_bool(self.scalar("true or false", |text| {
            match text.trim().to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(true),
                "false" | "no" | "off" | "0" => Some(false),
                _ => None,
            }
        })?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.shape {
            Shape::Null => visitor.visit_str(""),
            Shape::Text(text) => visitor.visit_borrowed_str(text),
            _ => Err(self.expected("a single value")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.shape == Shape::Null { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Problem> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let Shape::List(items) = &self.shape else { return Err(self.expected("a list")) };
        visitor.visit_seq(Items(items.iter().enumerate()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_map(self.fields(&[])?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        visitor.visit_map(self.fields(known)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let text = self.text(&[]).ok_or_else(|| self.expected(&known.join(" or ")))?;
        visitor.visit_enum(text.into_deserializer())
    }

    forward_to_deserialize_any! {
        i8 i16 u16 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<I>(I);

impl<'de, I: Iterator<Item = (usize, &'de Tree)>> de::SeqAccess<'de> for Items<I> {
    type Error = Problem;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Problem> {
        let read = |(index, item)| {
            seed.deserialize(item).map_err(|p: Problem| p.under(&format!("[{index}]"), item))
        };
        self.0.next().map(read).transpose()
    }
}

struct Fields<'de, I> {
    rest: I,
    current: Option<&'de (String, Tree)>,
}

impl<'de, I: Iterator<Item = &'de (String, Tree)>> de::MapAccess<'de> for Fields<'de, I> {
    type Error = Problem;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Problem> {
        self.current = self.rest.next();
        let read = |(name, value): &(String, Tree)| {
            seed.deserialize(name.as_str().into_deserializer())
                .map_err(|p: Problem| p.at_line(value.line))
        };
        self.current.map(read).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Problem> {
        let (name, value) = self.current.expect("serde asks for a key before its value");
        seed.deserialize(value)
            .map_err(|problem| problem.under(&name.escape_debug().to_string(), value))
    }
}
