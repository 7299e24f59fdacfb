//! The log, the metrics and the health endpoints.

mod http;
mod label;
mod log;
mod metrics;
mod scrape;

pub use self::{
    http::{Probes, spawn_server},
    log::log,
    metrics::Metrics,
    scrape::{OomSeries, ScrapeSnapshot},
};
