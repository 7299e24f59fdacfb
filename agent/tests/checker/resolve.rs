//! Follows a path through imports and re-exports to the module that defines its item.

use super::{parse::Crate, syntax::Segments};

/// An item that the crate defines.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Definition {
    pub module: Segments,
    pub name: String,
}

enum Resolved {
    Module(Segments),
    Item(Definition),
}

/// The lookups that are in progress. Imports can refer to each other, so a repeat must stop.
type Stack = Vec<(Segments, String)>;

impl Crate {
    /// Returns the item that `path` names when it is written in the module `from`. A path to a
    /// variant or method gives its type. Modules, local variables and other crates give `None`.
    pub fn definition(&self, from: &[String], path: &[String]) -> Option<Definition> {
        match self.resolve(from, path, false, &mut Stack::new())? {
            Resolved::Item(definition) => Some(definition),
            Resolved::Module(_) => None,
        }
    }

    /// A module and a function can share a name. `is_prefix` says that more segments follow the
    /// path, in which case the module is meant.
    fn resolve(
        &self,
        from: &[String],
        path: &[String],
        is_prefix: bool,
        stack: &mut Stack,
    ) -> Option<Resolved> {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()?),
                "self" => {}
                _ => {
                    let lookup = (module.clone(), name.clone());
                    if stack.contains(&lookup) {
                        return None;
                    }
                    stack.push(lookup);
                    let is_prefix = is_prefix || index + 1 < path.len();
                    let found = self.look_up(&module, name, is_prefix, stack);
                    stack.pop();
                    match found? {
                        Resolved::Module(child) => module = child,
                        item @ Resolved::Item(_) => return Some(item),
                    }
                }
            }
        }
        Some(Resolved::Module(module))
    }

    fn look_up(
        &self,
        path: &[String],
        name: &str,
        is_prefix: bool,
        stack: &mut Stack,
    ) -> Option<Resolved> {
        let module = &self.modules[path];
        let own_item = || Resolved::Item(Definition { module: path.to_vec(), name: name.into() });
        let child = [path, &[name.to_owned()]].concat();
        let has_child = self.modules.contains_key(&child);
        if has_child && is_prefix {
            return Some(Resolved::Module(child));
        }
        if module.definitions.contains(name) {
            return Some(own_item());
        }
        if let Some((_, target)) = module.imports.iter().find(|(imported, _)| imported == name) {
            // In `pub use self::run::run`, the first `run` is the child module.
            if has_child && let Some(rest) = strip_child(target, name) {
                return self.resolve(&child, rest, is_prefix, stack);
            }
            return self.resolve(path, target, is_prefix, stack);
        }
        if has_child {
            return Some(Resolved::Module(child));
        }
        if module.macro_definitions.contains(name) {
            return Some(own_item());
        }
        module.globs.iter().find_map(|glob| match self.resolve(path, glob, true, stack)? {
            Resolved::Module(source) => self.resolve(&source, &[name.into()], is_prefix, stack),
            Resolved::Item(_) => None,
        })
    }
}

/// Returns the rest of a path that starts with `child` or `self::child`.
fn strip_child<'a>(path: &'a [String], child: &str) -> Option<&'a [String]> {
    match path {
        [first, rest @ ..] if first == "self" => strip_child(rest, child),
        [first, rest @ ..] if first == child => Some(rest),
        _ => None,
    }
}
