//! Typed cgroup values, and how they are parsed, printed, compared and converted from CRI.
//!
//! Claims always use the file names of cgroup v2. [`v1`] translates them for a v1 hierarchy.

mod cpu;
mod cpuset;
mod file;
mod hugetlb;
mod invalid;
mod io;
mod key;
mod limit;
mod node;
mod quantity;
mod readable;
mod resources;
mod status;
pub mod systemd;
pub mod v1;
mod value;

pub use self::{
    cpu::{Bandwidth, Curve, DEFAULT_PERIOD, MIN_QUOTA, PERIODS, WEIGHTS, shares_for},
    cpuset::IdSet,
    file::{Controller, File},
    hugetlb::PageSize,
    invalid::{Invalid, nearest, quote},
    io::Device,
    key::{BySetting, Key},
    limit::{Limit, Units},
    node::Node,
    quantity::Quantity,
    resources::{Refusals, Resources},
    status::{State, Status},
    value::{Reading, Settings, Value},
};
