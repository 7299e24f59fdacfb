//! The log, the metrics and the health endpoints.

mod bound;
mod http;
mod label;
mod log;
mod metrics;
mod repeats;
mod scrape;
mod scraper;
mod stderr;
mod workloads;

pub use self::{
    bound::Bound,
    http::{Probes, spawn_server},
    log::log,
    metrics::Metrics,
    repeats::RepeatedDrift,
    scrape::{OomSeries, ScrapeSnapshot},
    stderr::LOG_BUFFER,
    workloads::{CounterSeries, Counters, StallSeries},
};
