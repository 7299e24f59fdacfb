//! Renders `top`, either once as a table or as an interactive screen.

mod columns;
mod screen;

pub use self::{
    columns::table,
    screen::{Next, Screen},
};
