//! The rules. Each returns one message for each place that breaks it.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
};

use syn::{Meta, visit::Visit};

use super::{
    parse::{Crate, Sources},
    syntax,
};

const MAX_IMPL_FILES: usize = 5;
const MAX_FIELDS: usize = 20;
/// A struct that derives one of these mirrors a command line or a document, which sets its size.
const EXEMPT_DERIVES: [&str; 4] = ["Args", "Parser", "Serialize", "Deserialize"];

/// For each file, the files that it imports from, with the name of one imported item.
type Imports<'a> = BTreeMap<&'a Path, BTreeMap<&'a Path, String>>;

/// Finds the types that have `impl` blocks in too many files.
pub fn scattered_types(code: &Crate) -> Vec<String> {
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for (path, module) in &code.modules {
        for definition in module.implemented.iter().filter_map(|name| code.definition(path, name)) {
            files.entry(definition).or_default().insert(module.file.display().to_string());
        }
    }
    let scattered = files.into_iter().filter(|(_, files)| files.len() > MAX_IMPL_FILES);
    scattered
        .map(|(definition, files)| {
            let (count, files) = (files.len(), Vec::from_iter(files).join(", "));
            format!("{} has impl blocks in {count} files: {files}", definition.name)
        })
        .collect()
}

/// Finds the structs that have too many fields.
pub fn large_structs(code: &Crate) -> Vec<String> {
    let mut findings = Vec::new();
    for module in code.modules.values() {
        for item in &module.structs {
            let is_exempt = item.derives.iter().any(|name| EXEMPT_DERIVES.contains(&name.as_str()));
            if item.field_count > MAX_FIELDS && !is_exempt {
                let file = module.file.display();
                findings.push(format!("{file}: {} has {} fields", item.name, item.field_count));
            }
        }
    }
    findings
}

/// Finds the shortest import cycle through each file. An import counts toward the file that
/// defines the item, so a file that only declares modules and re-exports is never in a cycle.
pub fn import_cycles(code: &Crate) -> Vec<String> {
    let mut imports = Imports::new();
    for (path, module) in &code.modules {
        let imported = imports.entry(&module.file).or_default();
        for definition in module.mentions.iter().filter_map(|name| code.definition(path, name)) {
            let file = &code.modules[&definition.module].file;
            if *file != module.file {
                imported.entry(file).or_insert(definition.name);
            }
        }
    }
    let mut findings = Vec::new();
    let mut reported = BTreeSet::new();
    for cycle in imports.keys().filter_map(|file| shortest_cycle(&imports, file)) {
        if reported.insert(cycle.iter().copied().collect::<BTreeSet<_>>()) {
            let step =
                |pair: &[&Path]| format!("{} in {}", imports[pair[0]][pair[1]], pair[1].display());
            let steps: Vec<_> = cycle.windows(2).map(step).collect();
            findings.push(format!("{} uses {}", cycle[0].display(), steps.join(", which uses ")));
        }
    }
    findings
}

/// Returns the files on the shortest way from `start` back to itself, with `start` at both ends.
fn shortest_cycle<'a>(imports: &Imports<'a>, start: &'a Path) -> Option<Vec<&'a Path>> {
    let mut visited = BTreeSet::new();
    let mut routes = VecDeque::from([vec![start]]);
    while let Some(route) = routes.pop_front() {
        for &next in imports[route.last()?].keys() {
            let longer = [route.as_slice(), &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if visited.insert(next) {
                routes.push_back(longer);
            }
        }
    }
    None
}

/// Finds the files that have a `path` attribute, in test code too.
pub fn path_attributes(sources: &Sources) -> Vec<String> {
    struct Finder(bool);

    impl Visit<'_> for Finder {
        fn visit_attribute(&mut self, attribute: &syn::Attribute) {
            self.0 |= sets_path(&attribute.meta);
        }
    }

    fn sets_path(meta: &Meta) -> bool {
        meta.path().is_ident("path")
            || meta.path().is_ident("cfg_attr") && syntax::arguments(meta).iter().any(sets_path)
    }

    let mut findings = Vec::new();
    for (file, text) in sources {
        let mut finder = Finder(false);
        finder.visit_file(&syn::parse_file(text).unwrap());
        if finder.0 {
            findings.push(format!("{} includes a module by its path", file.display()));
        }
    }
    findings
}

/// Compares the imports between top-level modules with the table in the architecture page.
pub fn layer_violations(code: &Crate, page: &str) -> Vec<String> {
    let allowed = allowed_imports(page);
    let is_top_level = |name: &str| code.modules.contains_key([name.to_owned()].as_slice());
    let mut findings = BTreeSet::new();
    for name in allowed.keys().filter(|name| !is_top_level(name)) {
        findings.insert(format!("the table lists {name}, which is not a module"));
    }
    for (path, module) in &code.modules {
        let Some(layer) = path.first() else { continue };
        let Some(allowed) = allowed.get(layer.as_str()) else {
            findings.insert(format!("the table has no row for {layer}"));
            continue;
        };
        for used in module.mentions.iter().filter_map(|name| top_level_name(path, name)) {
            if is_top_level(used) && !allowed.contains(used) {
                findings.insert(format!("{}: {layer} may not use {used}", module.file.display()));
            }
        }
    }
    findings.into_iter().collect()
}

/// Returns the name after `crate::`, or after enough `super::` segments to reach the crate root.
fn top_level_name<'a>(from: &[String], path: &'a [String]) -> Option<&'a str> {
    let supers = path.iter().take_while(|segment| *segment == "super").count();
    match path {
        [first, name, ..] if first == "crate" => Some(name),
        _ if supers == from.len() => path.get(supers).map(String::as_str),
        _ => None,
    }
}

/// Reads the table. A module may use the modules in its own row, those in its last column, and
/// whatever those may use.
fn allowed_imports(page: &str) -> BTreeMap<&str, BTreeSet<&str>> {
    let (_, table) = page.split_once("| In `agent/src`").expect("the page has a table of modules");
    let names = |cell| str::split(cell, '`').skip(1).step_by(2);
    let mut allowed = BTreeMap::<_, BTreeSet<_>>::new();
    for row in table.lines().skip(2).take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').collect();
        let direct: Vec<_> = if cells[3].contains("all above") {
            allowed.keys().copied().collect()
        } else {
            names(cells[3]).collect()
        };
        let mut all: BTreeSet<_> = names(cells[1]).collect();
        for name in direct {
            all.extend(allowed.get(name).unwrap_or_else(|| panic!("{name} has no earlier row")));
        }
        allowed.extend(names(cells[1]).map(|name| (name, all.clone())));
    }
    allowed
}
