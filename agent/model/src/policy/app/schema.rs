//! The fields of a `KubeDirectorApp`, with the constraints of its `v1beta1` definition.

use crate::{
    document::{
        Field::{Nullable, Optional, Required},
        Schema::{self, Flag, Integer, List, Map, Object, Open, Text},
    },
    setting::Quantity,
};

const ANY: Schema = Text(|_| true, "text");
const FILLED: Schema = Text(|text| !text.is_empty(), "allowed: it must not be empty");
const COUNT: Schema = Integer(0, i64::MAX);
const QUANTITY: Schema = Text(
    |text| !text.starts_with('+') && text.parse::<Quantity>().is_ok(),
    "a quantity such as 2Gi or 500m",
);
const ROLE: Schema = Text(
    |text| is_word(text, 63, char::is_ascii_alphanumeric, "-_."),
    "a role id: up to 63 letters and digits, with - _ or . between them",
);
const SERVICE: Schema = Text(
    |text| is_word(text, 15, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-"),
    "up to 15 lower-case letters and digits, with - between them",
);
const CARDINALITY: Schema = Text(
    |text| is_word(text.strip_suffix('+').unwrap_or(text), usize::MAX, char::is_ascii_digit, ""),
    "a cardinality such as 1 or 2+",
);
const DIRECTORIES: Schema = List(&Text(
    |text| text.starts_with('/') && !text.ends_with('/'),
    "an absolute path with no / at its end",
));
const EVENTS: Schema = List(&Text(
    |text| matches!(text, "configure" | "addnodes" | "delnodes"),
    "configure, addnodes or delnodes",
));
const PACKAGE: Schema = Object(&[
    Required(
        "packageURL",
        Text(
            |text| is_url(text, &["file", "http", "https"], &[".tgz"]),
            "a file, http or https URL that ends in .tgz",
        ),
    ),
    Optional("useNewSetupLayout", Flag),
]);
const LABEL: &[crate::document::Field] = &[Required("name", FILLED), Optional("description", ANY)];
// KubeDirector's pattern admits `htt`, so an app in a cluster may have that.
const LOGO: Schema = Text(
    |text| is_url(text, &["file", "htt", "http", "https"], &[".jpeg", ".png"]),
    "a file, http or https URL that ends in .jpeg or .png",
);

const ENDPOINT: Schema = Object(&[
    Required("port", Integer(1, 65_535)),
    Optional("urlScheme", SERVICE),
    Optional("path", ANY),
    Optional("isDashboard", Flag),
    Optional("hasAuthToken", Flag),
]);

const SERVICES: Schema = List(&Open(&[
    Required("id", SERVICE),
    Optional("label", Object(LABEL)),
    Optional("exported_service", ANY),
    Optional("endpoint", ENDPOINT),
]));

const MINIMUMS: Schema = Open(&[
    Optional("memory", QUANTITY),
    Optional("cpu", QUANTITY),
    Optional("ephemeral-storage", QUANTITY),
    Optional("nvidia.com/gpu", QUANTITY),
    Optional("amd.com/gpu", QUANTITY),
]);

const ROLES: Schema = List(&Object(&[
    Required("id", ROLE),
    Required("cardinality", CARDINALITY),
    Optional("imageRepoTag", FILLED),
    Nullable("configPackage", PACKAGE),
    Optional("persistDirs", DIRECTORIES),
    Optional("eventList", EVENTS),
    Optional("maxLogSizeDump", COUNT),
    Optional("containerSpec", Object(&[Optional("stdin", Flag), Optional("tty", Flag)])),
    Optional("minResources", MINIMUMS),
    Optional(
        "minStorage",
        Object(&[Required("size", QUANTITY), Optional("ephemeralModeSupported", Flag)]),
    ),
]));

const CONFIG: Schema = Object(&[
    Required("selectedRoles", List(&FILLED)),
    Required(
        "roleServices",
        List(&Object(&[Required("roleID", ROLE), Required("serviceIDs", List(&SERVICE))])),
    ),
    Optional("configMeta", Map(&ANY)),
]);

pub const SPEC: Schema = Open(&[
    Required("label", Open(LABEL)),
    Required("distroID", FILLED),
    Required("version", FILLED),
    Required("configSchemaVersion", Integer(7, i64::MAX)),
    Optional("defaultImageRepoTag", FILLED),
    Optional("defaultConfigPackage", PACKAGE),
    Optional("defaultPersistDirs", DIRECTORIES),
    Optional("defaultEventList", EVENTS),
    Optional("defaultMaxLogSizeDump", COUNT),
    Optional("capabilities", List(&FILLED)),
    Optional("systemdRequired", Flag),
    Optional("logoURL", LOGO),
    Optional("services", SERVICES),
    Required("roles", ROLES),
    Required("config", CONFIG),
]);

fn is_word(text: &str, longest: usize, is_plain: fn(&char) -> bool, between: &str) -> bool {
    text.len() <= longest
        && text.starts_with(|c| is_plain(&c))
        && text.ends_with(|c| is_plain(&c))
        && text.chars().all(|c| is_plain(&c) || between.contains(c))
}

fn is_url(text: &str, schemes: &[&str], endings: &[&str]) -> bool {
    text.split_once("://").is_some_and(|(scheme, rest)| {
        schemes.contains(&scheme)
            && endings
                .iter()
                .any(|ending| rest.strip_suffix(ending).is_some_and(|stem| !stem.is_empty()))
    })
}
