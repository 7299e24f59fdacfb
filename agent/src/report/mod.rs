//! Events, metrics and the health endpoints.

mod event;
mod http;
mod metrics;

pub use self::{
    event::{Detail, Event, SettingState, Trigger},
    http::{Probes, serve},
    metrics::{Census, Metrics, OomSeries},
};
