//! Keeps the code in a shape that a newcomer can follow: small types, no import cycles, and layers.
//!
//! The checks cover every crate under `agent`, and `xtask`. They leave out test-only code.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod checker;

use std::{
    fs,
    path::{Path, PathBuf},
};

use checker::{Crate, Sources, rules};

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Reads the Rust files below a directory, leaving out hidden directories and build output.
fn read_sources(directory: &Path) -> Sources {
    let mut sources = Sources::new();
    for entry in fs::read_dir(workspace().join(directory)).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        let path = directory.join(&name);
        if entry.file_type().unwrap().is_dir() {
            if !name.starts_with('.') && name != "target" {
                sources.extend(read_sources(&path));
            }
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(path, fs::read_to_string(entry.path()).unwrap());
        }
    }
    sources
}

/// Applies a rule to each library and binary under `agent` and `xtask`.
fn check_crates(rule: fn(&Crate) -> Vec<String>) {
    let mut sources = read_sources(Path::new("agent"));
    sources.extend(read_sources(Path::new("xtask")));
    let roots: Vec<&PathBuf> = sources
        .keys()
        .filter(|path| path.ends_with("src/lib.rs") || path.ends_with("src/main.rs"))
        .collect();
    for known in ["agent/src/lib.rs", "agent/model/src/lib.rs", "xtask/src/main.rs"] {
        assert!(roots.contains(&&PathBuf::from(known)), "{known} was not found");
    }
    let findings: Vec<_> =
        roots.into_iter().flat_map(|root| rule(&Crate::parse(&sources, root))).collect();
    assert_none(&findings);
}

#[track_caller]
fn assert_none(findings: &[String]) {
    assert!(findings.is_empty(), "\n{}\n", findings.join("\n"));
}

#[test]
fn no_type_is_implemented_in_more_than_five_files() {
    check_crates(rules::scattered_types);
}

#[test]
fn no_struct_of_state_has_more_than_twenty_fields() {
    check_crates(rules::large_structs);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    check_crates(rules::import_cycles);
}

#[test]
fn no_module_is_included_by_path() {
    assert_none(&rules::path_attributes(&read_sources(Path::new(""))));
}

#[test]
fn imports_follow_the_table_in_the_architecture_page() {
    let page = fs::read_to_string(workspace().join("docs/architecture.md")).unwrap();
    let agent = Crate::parse(&read_sources(Path::new("agent/src")), Path::new("agent/src/lib.rs"));
    assert_none(&rules::layer_violations(&agent, &page));
}
