//! What the manifests of every kind have in common: a `spec` and a name.

use serde::Deserialize;

use crate::setting::Invalid;

/// A manifest, of which only the `spec` is read.
#[derive(Deserialize)]
pub(super) struct Body<T> {
    pub spec: T,
}

/// Validates a name as Kubernetes does, so that a file can be applied to a cluster unchanged.
pub(super) fn check_name(name: &str, longest: usize) -> Result<(), Invalid> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() > longest {
        return Err(Invalid(format!("a name has at most {longest} characters")));
    }
    let valid = name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|c| plain(c) || c == '-' || c == '.');
    if !valid {
        return Err(Invalid::new(name, "a name of lower-case letters, digits, - and ."));
    }
    Ok(())
}
