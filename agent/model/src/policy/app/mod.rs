//! KubeDirector's `KubeDirectorApp`, whose roles give containers a floor.

mod compile;
mod member;
mod schema;
#[cfg(test)]
mod tests;

pub use self::{
    compile::{App, Role},
    member::Member,
};
