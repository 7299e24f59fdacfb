//! The ids of pods and containers.

use std::{borrow::Borrow, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::setting::Invalid;

/// Declares an id type whose values are safe to use in a directory's name.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl $name {
            /// Checks that the text has 1 to 128 letters, digits, `-` and `_`.
            pub fn new(text: &str) -> Result<Self, Invalid> {
                let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
                if plain && (1..=128).contains(&text.len()) {
                    Ok(Self(text.into()))
                } else {
                    Err(Invalid::new(text, concat!($what, ": 1 to 128 letters, digits, - and _")))
                }
            }

            /// Returns the id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id!(
    /// A pod's uid. For a static pod, this is kubelet's hash of its manifest.
    PodUid,
    "a pod uid"
);
id!(
    /// A container's id, without the runtime's scheme.
    ContainerId,
    "a container id"
);

/// Strips the scheme, such as `containerd://`, that the Kubernetes API puts before a container id.
pub fn without_scheme(id: &str) -> &str {
    id.split_once("://").map_or(id, |(_, bare)| bare)
}
