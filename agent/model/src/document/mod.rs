//! Parses YAML and JSON into trees that keep their line numbers, and reads typed values from them.

mod checker;
mod de;
mod problem;
mod schema;
mod size;
mod text;
mod tree;

pub(crate) use self::{
    checker::Checker,
    schema::{Field, Schema},
};
pub use self::{
    problem::Problem,
    size::Size,
    text::{MAX_FILE_BYTES, is_blank, parse},
    tree::{Shape, Tree},
};
