//! Reads a crate into a table of modules, with what each one defines, imports and mentions.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use syn::{
    ImplItem, Item, ItemMod, ItemStruct, Stmt, Type, UseTree,
    visit::{self, Visit},
};

use super::syntax::{self, Segments, is_test_only, segments};

/// The text of each Rust file, by its path.
pub type Sources = BTreeMap<PathBuf, String>;

/// A crate without its test-only code.
#[derive(Default)]
pub struct Crate {
    /// The modules by their path from the crate root, which has the empty path.
    pub modules: BTreeMap<Segments, Module>,
}

#[derive(Default)]
pub struct Module {
    /// The file that holds the module. An inline module shares the file of its parent.
    pub file: PathBuf,
    pub definitions: BTreeSet<String>,
    /// The names that the module's macros appear to define.
    pub macro_definitions: BTreeSet<String>,
    /// Each name that a `use` brings into scope, with the path that it stands for.
    pub imports: Vec<(String, Segments)>,
    /// The paths of the `use path::*` imports.
    pub globs: Vec<Segments>,
    /// Every path in the module, including those of its imports.
    pub mentions: BTreeSet<Segments>,
    /// The `Self` type of each `impl` block.
    pub implemented: Vec<Segments>,
    pub structs: Vec<Struct>,
}

pub struct Struct {
    pub name: String,
    pub field_count: usize,
    /// The last segment of each derived trait's path.
    pub derives: Vec<String>,
}

impl Crate {
    /// Parses the crate whose `lib.rs` or `main.rs` is `root`.
    pub fn parse(sources: &Sources, root: &Path) -> Self {
        let mut parsed = Self::default();
        parsed.add_file(sources, root, root.parent().unwrap(), Segments::new());
        parsed
    }

    fn add_file(&mut self, sources: &Sources, file: &Path, directory: &Path, path: Segments) {
        let syntax = syn::parse_file(&sources[file])
            .unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display()));
        if !syntax.attrs.iter().any(syntax::marks_test_code) {
            self.add_module(sources, file, directory, path, &syntax.items);
        }
    }

    /// Adds a module and its descendants. `directory` is where the files of its children are.
    fn add_module(
        &mut self,
        sources: &Sources,
        file: &Path,
        directory: &Path,
        path: Segments,
        items: &[Item],
    ) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items.iter().filter(|item| !is_test_only(item)) {
            let Item::Mod(ItemMod { ident, content, .. }) = item else {
                module.define(item);
                module.visit_item(item);
                continue;
            };
            let child = [path.as_slice(), &[ident.to_string()]].concat();
            let directory = directory.join(ident.to_string());
            if let Some((_, items)) = content {
                self.add_module(sources, file, &directory, child, items);
                continue;
            }
            let candidates = [directory.with_extension("rs"), directory.join("mod.rs")];
            let Some(found) = candidates.iter().find(|file| sources.contains_key(*file)) else {
                panic!("{} declares the module {ident}, which has no file", file.display());
            };
            self.add_file(sources, found, &directory, child);
        }
        self.modules.insert(path, module);
    }
}

impl Module {
    fn define(&mut self, item: &Item) {
        let name = match item {
            Item::Const(item) => &item.ident,
            Item::Enum(item) => &item.ident,
            Item::Fn(item) => &item.sig.ident,
            Item::Static(item) => &item.ident,
            Item::Struct(item) => &item.ident,
            Item::Trait(item) => &item.ident,
            Item::Type(item) => &item.ident,
            Item::Union(item) => &item.ident,
            Item::Macro(item) => {
                let tokens = item.mac.tokens.clone();
                self.macro_definitions.extend(syntax::names_defined_by(tokens, true));
                let Some(name) = &item.ident else { return };
                name
            }
            _ => return,
        };
        self.definitions.insert(name.to_string());
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let extended = |name: &syn::Ident| {
            if name == "self" && !prefix.is_empty() {
                prefix.to_vec()
            } else {
                [prefix, &[name.to_string()]].concat()
            }
        };
        let (name, path) = match tree {
            UseTree::Path(step) => return self.import(&extended(&step.ident), &step.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.mentions.insert(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(leaf) => {
                let path = extended(&leaf.ident);
                (path.last().unwrap().clone(), path)
            }
            UseTree::Rename(leaf) => (leaf.rename.to_string(), extended(&leaf.ident)),
        };
        self.mentions.insert(path.clone());
        self.imports.push((name, path));
    }
}

impl Visit<'_> for Module {
    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !is_test_only(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        if !is_test_only(statement) {
            visit::visit_stmt(self, statement);
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !is_test_only(field) {
            visit::visit_field(self, field);
        }
    }

    /// Skips the path in `pub(in path)`, which is not an import.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.insert(segments(path));
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &proc_macro2::TokenStream) {
        self.mentions.extend(syntax::paths_in(tokens.clone()));
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        let mut implemented = &*item.self_ty;
        while let Type::Reference(reference) = implemented {
            implemented = &reference.elem;
        }
        if let Type::Path(named) = implemented {
            self.implemented.push(segments(&named.path));
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_item_struct(&mut self, item: &ItemStruct) {
        let lists = item.attrs.iter().filter(|attribute| attribute.path().is_ident("derive"));
        let derives = lists.flat_map(|list| syntax::arguments(&list.meta));
        self.structs.push(Struct {
            name: item.ident.to_string(),
            field_count: item.fields.iter().filter(|field| !is_test_only(field)).count(),
            derives: derives.filter_map(|derive| segments(derive.path()).pop()).collect(),
        });
        visit::visit_item_struct(self, item);
    }
}
