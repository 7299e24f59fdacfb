//! Helpers for the parts of the syntax that `syn` leaves as tokens: attributes and macro bodies.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{
    Attribute, Meta, Token,
    parse::{ParseStream, Parser},
    punctuated::Punctuated,
};

/// The names in a path, such as `["crate", "plan", "Mode"]`.
pub type Segments = Vec<String>;

pub fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// Returns the comma-separated arguments of an attribute such as `derive(..)` or `any(..)`.
pub fn arguments(meta: &Meta) -> Vec<Meta> {
    let Meta::List(list) = meta else { return Vec::new() };
    let parsed = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    parsed.map(Vec::from_iter).unwrap_or_default()
}

/// Returns whether an item, field or statement is compiled only for tests.
pub fn is_test_only(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream<'_>| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>()?;
        Ok(attributes)
    };
    leading_attributes.parse2(node.to_token_stream()).unwrap().iter().any(marks_test_code)
}

pub fn marks_test_code(attribute: &Attribute) -> bool {
    attribute.path().is_ident("test")
        || attribute.path().is_ident("cfg") && arguments(&attribute.meta).iter().any(implies_test)
}

/// Returns whether a `cfg` predicate is true only in tests. Only tests turn on the `examples` feature.
fn implies_test(predicate: &Meta) -> bool {
    match predicate {
        Meta::Path(path) => path.is_ident("test"),
        Meta::NameValue(pair) => pair.to_token_stream().to_string() == r#"feature = "examples""#,
        Meta::List(list) if list.path.is_ident("any") => {
            arguments(predicate).iter().all(implies_test)
        }
        Meta::List(list) => {
            list.path.is_ident("all") && arguments(predicate).iter().any(implies_test)
        }
    }
}

/// Finds every path of two or more segments in the body of a macro or attribute.
pub fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths: Vec<Segments> = Vec::new();
    let mut current = Segments::new();
    let mut after_separator = false;
    let mut tokens = tokens.into_iter();
    while let Some(token) = tokens.next() {
        if let TokenTree::Punct(punct) = &token
            && punct.as_char() == ':'
            && punct.spacing() == Spacing::Joint
        {
            tokens.next();
            after_separator = true;
            continue;
        }
        if !after_separator {
            paths.push(std::mem::take(&mut current));
        }
        after_separator = false;
        match token {
            TokenTree::Ident(name) => current.push(name.to_string()),
            TokenTree::Group(group) => paths.extend(paths_in(group.stream())),
            TokenTree::Punct(_) | TokenTree::Literal(_) => {}
        }
    }
    paths.push(current);
    paths.retain(|path| path.len() > 1);
    paths
}

/// Finds the names that a macro in item position may define. These are its top-level arguments,
/// and any name that follows a keyword such as `struct`.
pub fn names_defined_by(tokens: TokenStream, is_top_level: bool) -> Vec<String> {
    const KEYWORDS: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];
    let mut names = Vec::new();
    let mut previous = String::new();
    for token in tokens {
        match &token {
            TokenTree::Ident(name) if is_top_level || KEYWORDS.contains(&previous.as_str()) => {
                names.push(name.to_string());
            }
            TokenTree::Group(group) => names.extend(names_defined_by(group.stream(), false)),
            _ => {}
        }
        previous = token.to_string();
    }
    names
}
