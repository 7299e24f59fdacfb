//! Events, metrics and the health endpoints.

mod census;
mod event;
mod http;
mod metrics;

pub use self::{
    census::{Census, OomSeries},
    event::{Detail, Event, SettingState, Trigger},
    http::{Probes, serve},
    metrics::Metrics,
};
