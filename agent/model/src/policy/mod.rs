//! The documents that users write, and the claims that policies make.

mod allow_overrides;
mod amount;
mod annotation_json;
mod annotations;
mod app;
mod boost;
mod catalog;
mod cgroup_policy;
mod cluster;
mod compile;
mod floor;
pub mod flow;
pub mod koordinator;
mod labels;
mod manager;
mod manifest;
mod matching;
mod notes;
mod object;
mod parse;
mod rule;
pub(crate) mod schema;
mod selector;
mod slips;
mod spec;
mod subject;
pub mod transition;

pub(crate) use self::spec::Text;
pub use self::{
    allow_overrides::{AllowOverrides, overridable_file, parse_ttl},
    annotations::Annotations,
    app::{App, Member, Role},
    boost::Boost,
    catalog::{Catalog, Entry, Loaded, Stored, Version},
    cgroup_policy::Policy,
    cluster::{Amounts, Declared, NodeInfo, PodSpec},
    floor::Floor,
    flow::{FlowSchema, PriorityLevel},
    labels::LabelSelector,
    manager::Manager,
    notes::MAX_MEMORY_MIN_PERCENT,
    object::{Id, Kind, Object},
    parse::typed_rules,
    rule::{Basis, Rule},
    schema::{GROUP, PLURAL, VERSION},
    spec::{FailurePolicy, Inject, KIND, Mode, OnForeignWrite, OnStall, Until},
    subject::Subject,
    transition::TransitionRules,
};
