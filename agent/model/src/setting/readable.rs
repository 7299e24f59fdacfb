//! Formats kernel values for people.

use std::time::Duration;

use super::{Bandwidth, DEFAULT_PERIOD, File, Limit, Quantity};

impl File {
    /// Formats a kernel value as people write it, such as `64Mi` or `500m`.
    pub fn readable(self, value: &str) -> String {
        let cpus = |bandwidth: Bandwidth| {
            let millis = bandwidth.quota?.scale(1000, bandwidth.period?);
            let amount = match millis {
                Limit::Max => "max".into(),
                Limit::At(millis) if millis % 1000 == 0 => (millis / 1000).to_string(),
                Limit::At(millis) => format!("{millis}m"),
            };
            let period = bandwidth.period.filter(|period| *period != DEFAULT_PERIOD);
            Some(
                amount
                    + &period
                        .map(|period| format!(" per {:?}", Duration::from_micros(period)))
                        .unwrap_or_default(),
            )
        };
        match self {
            Self::CpuMax => Bandwidth::parse(value).ok().and_then(cpus),
            file if file.holds_bytes() && value == "-1" => Some("max".into()),
            file if file.holds_bytes() => value.parse().ok().map(Quantity::show_bytes),
            _ => None,
        }
        .unwrap_or_else(|| if value.is_empty() { "\"\"".into() } else { value.into() })
    }
}
