//! Events, metrics and the health endpoints.

mod census;
mod http;
mod log;
mod metrics;

pub use self::{
    census::{Census, OomSeries},
    http::{Probes, serve},
    log::log,
    metrics::Metrics,
};
