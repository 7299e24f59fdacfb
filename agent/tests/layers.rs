//! Each module uses only what the table in `docs/architecture.md` allows it.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{collections::BTreeMap, fs, path::Path};

fn sources(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect();
    }
    vec![fs::read_to_string(path).unwrap()]
}

/// The first name of each path in a `crate::` path or list.
fn used(source: &str) -> Vec<&str> {
    let first = |text| str::trim_start(text).split(|c: char| !c.is_alphanumeric()).next().unwrap();
    let mut names = Vec::new();
    for rest in source.split("#[cfg(test)]\nmod tests {").next().unwrap().split("crate::").skip(1) {
        names.push(first(rest));
        let mut depth = 0;
        for (index, c) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => names.push(first(&rest[index + 1..])),
                _ => {}
            }
        }
    }
    names
}

#[test]
fn imports_follow_the_table() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = fs::read_to_string(root.join("../docs/architecture.md")).unwrap();
    let rows = manual
        .split("| In `agent/src`")
        .nth(1)
        .unwrap()
        .lines()
        .skip(2)
        .take_while(|line| line.starts_with('|'));
    let names = |cell| str::split(cell, '`').skip(1).step_by(2).collect::<Vec<_>>();
    let mut allowed = BTreeMap::<_, Vec<_>>::new();
    for cells in rows.map(|row| row.split('|').collect::<Vec<_>>()) {
        let direct = if cells[3].contains("all above") {
            allowed.keys().copied().collect()
        } else {
            names(cells[3])
        };
        let all: Vec<_> =
            direct.iter().flat_map(|name| allowed[name].clone()).chain(names(cells[1])).collect();
        allowed.extend(names(cells[1]).into_iter().map(|name| (name, all.clone())));
    }
    let folders = fs::read_dir(root.join("src"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir());
    for folder in folders {
        let module = folder.file_name().unwrap().to_str().unwrap();
        for source in sources(&folder).iter().filter(|source| {
            !source.contains("use super::*;") || source.contains("#[cfg(test)]\nmod tests {")
        }) {
            for name in used(source).into_iter().filter(|name| !name.is_empty()) {
                assert!(
                    allowed[module].contains(&name),
                    "{module} uses {name}:\n{}",
                    source.lines().next().unwrap()
                );
            }
        }
    }
}
