//! Tests of the checker itself, on crates of a few lines.

use std::path::Path;

use super::{Crate, Sources, rules};

const NONE: [&str; 0] = [];

fn sources(files: &[(&str, &str)]) -> Sources {
    files.iter().map(|(path, text)| (path.into(), (*text).into())).collect()
}

fn parse(files: &[(&str, &str)]) -> Crate {
    Crate::parse(&sources(files), Path::new("lib.rs"))
}

/// Returns the cycles in a crate where `a.rs` uses `b.rs`, and `b.rs` also has the given text.
fn cycles_with(text: &str) -> Vec<String> {
    rules::import_cycles(&parse(&[
        ("lib.rs", "mod a; mod b; mod facade; pub use a::A as Renamed;"),
        ("a.rs", "use crate::b::B; pub struct A(B);"),
        ("b.rs", &format!("pub struct B; {text}")),
        ("facade/mod.rs", "pub use crate::a::*;"),
    ]))
}

#[test]
fn a_cycle_is_found_however_the_import_is_written() {
    for text in [
        "use crate::a::A;",
        "use super::{a::{A as Other}};",
        "use crate::Renamed;",
        "use crate::facade::A;",
        "use crate::a::{self}; fn f(_: a::A) {}",
        "use crate::a::*; fn f(_: Vec<A>) {}",
        "fn f() { super::a::A::new(); }",
        "fn f() { use crate::a::A; }",
        "fn f() { println!(\"{}\", crate::a::A::NAME); }",
        "mod inner { use super::super::a::A; }",
        "#[cfg(not(test))] use crate::a::A;",
        "#[cfg(any(test, unix))] use crate::a::A;",
    ] {
        assert_eq!(cycles_with(text), ["a.rs uses B in b.rs, which uses A in a.rs"], "{text}");
    }
}

#[test]
fn test_code_comments_and_other_crates_make_no_cycle() {
    for text in [
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] mod tests;",
        "#[cfg(any(test, feature = \"examples\"))] use crate::a::A;",
        "impl B { #[cfg(test)] fn f(_: crate::a::A) {} }",
        "fn f() { #[cfg(test)] crate::a::A::new(); }",
        "/// See [`crate::a::A`].\nfn f() {}",
        "use other::a::A;",
    ] {
        assert_eq!(cycles_with(text), NONE, "{text}");
    }
}

#[test]
fn a_parent_module_is_in_a_cycle_only_if_it_defines_something() {
    let cycles = |parent, child| {
        rules::import_cycles(&parse(&[
            ("lib.rs", "mod m;"),
            ("m/mod.rs", parent),
            ("m/x.rs", child),
            ("m/y.rs", "pub struct Y;"),
        ]))
    };
    let child = "use super::Y; pub struct X(Y);";
    assert_eq!(cycles("mod x; mod y; pub use self::{x::X, y::Y};", child), NONE);
    assert_eq!(
        cycles("mod x; pub use self::x::X; pub struct Y;", child),
        ["m/mod.rs uses X in m/x.rs, which uses Y in m/mod.rs"]
    );
}

#[test]
fn a_long_cycle_is_followed_through_macros_and_shared_names() {
    let code = parse(&[
        ("lib.rs", "mod a; mod b; mod run; pub use self::run::run;"),
        ("a.rs", "use crate::b::Id; pub struct A;"),
        ("b.rs", "declare_id!(Id); fn f() { crate::run(); }"),
        ("run.rs", "pub fn run(_: crate::a::A) {}"),
    ]);
    assert_eq!(
        rules::import_cycles(&code),
        ["a.rs uses Id in b.rs, which uses run in run.rs, which uses A in a.rs"]
    );
}

#[test]
fn impl_blocks_are_counted_by_file_and_by_definition() {
    let scattered = |sixth| {
        rules::scattered_types(&parse(&[
            ("lib.rs", "mod a; mod b; mod c; mod d; mod e; struct T; impl T {} impl T {}"),
            ("a.rs", "impl crate::T {}"),
            ("b.rs", "use crate::T as U; impl U {}"),
            ("c.rs", "use super::*; impl Clone for T {}"),
            ("d.rs", "impl IntoIterator for &super::T {}"),
            ("e.rs", sixth),
        ]))
    };
    assert_eq!(scattered("struct T; impl T {}"), NONE);
    assert_eq!(scattered("#[cfg(test)] impl crate::T {}"), NONE);
    assert_eq!(
        scattered("impl crate::T {}"),
        ["T has impl blocks in 6 files: a.rs, b.rs, c.rs, d.rs, e.rs, lib.rs"]
    );
}

#[test]
fn only_arguments_and_documents_may_have_many_fields() {
    let large = |attribute: &str, count| {
        let fields: Vec<_> = (0..count).map(|index| format!("f{index}: u8")).collect();
        let text = format!("{attribute} struct S {{ {} }}", fields.join(", "));
        rules::large_structs(&parse(&[("lib.rs", &text)]))
    };
    assert_eq!(large("", 20), NONE);
    assert_eq!(large("#[derive(Debug)]", 21), ["lib.rs: S has 21 fields"]);
    assert_eq!(large("#[derive(Debug, clap::Args)]", 21), NONE);
    assert_eq!(large("#[derive(Deserialize)]", 21), NONE);
}

#[test]
fn a_path_attribute_is_found_but_not_a_mention_of_one() {
    let files = sources(&[
        ("a.rs", "#[cfg(test)] #[path = \"x.rs\"] mod x;"),
        ("b.rs", "mod m { #[cfg_attr(unix, path = \"x.rs\")] mod x; }"),
        ("c.rs", "const TEXT: &str = \"#[path]\";"),
    ]);
    assert_eq!(
        rules::path_attributes(&files),
        ["a.rs includes a module by its path", "b.rs includes a module by its path"]
    );
}

#[test]
fn a_layer_may_use_only_the_layers_that_its_row_leads_to() {
    let page = "| In `agent/src` | Job | May use |\n|---|---|---|\n| `low`, `gone` | | |\n\
                | `middle` | | `low` |\n| `high` | | `middle` |\n| `top` | | all above |\n";
    let code = parse(&[
        ("lib.rs", "mod low; mod middle; mod high; mod top; mod extra;"),
        ("low.rs", "use super::middle::M;"),
        ("middle/mod.rs", "mod inner; use crate::low::L;"),
        ("middle/inner.rs", "use crate::{low::L, high::H};"),
        ("high.rs", "use crate::low::L;"),
        ("top.rs", "use crate::{high::H, low::L};"),
        ("extra.rs", ""),
    ]);
    assert_eq!(
        rules::layer_violations(&code, page),
        [
            "low.rs: low may not use middle",
            "middle/inner.rs: middle may not use high",
            "the table has no row for extra",
            "the table lists gone, which is not a module",
        ]
    );
}
