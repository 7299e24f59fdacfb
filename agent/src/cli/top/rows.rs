//! From two readings of the counters to the rows of a table. No I/O.

use std::cmp::Ordering;

use cgwarden_proto::admin::{Usage, UsageResponse};
use serde::Serialize;

use crate::cli::output::plain;

/// One container over the last interval.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub id: String,
    pub state: String,
    cpu_millis: Option<u64>,
    cpu_limit_millis: Option<u64>,
    /// Of the bandwidth periods.
    throttled_percent: Option<u64>,
    memory_bytes: Option<u64>,
    memory_limit_bytes: Option<u64>,
    swap_bytes: Option<u64>,
    cpu_pressure: Option<f64>,
    memory_pressure: Option<f64>,
    io_pressure: Option<f64>,
    drifts: u64,
    oom_kills: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sort {
    Cpu,
    Throttled,
    Memory,
    Swap,
    Pressure,
    Drift,
    Oom,
    Name,
}

/// Each column's title, width and order.
pub const COLUMNS: [(&str, u16, Sort); 7] = [
    ("CPU/LIM", 11, Sort::Cpu),
    ("THR", 4, Sort::Throttled),
    ("MEM/LIM", 11, Sort::Memory),
    ("SWAP", 5, Sort::Swap),
    ("PSI c/m/i", 9, Sort::Pressure),
    ("DRIFT", 5, Sort::Drift),
    ("OOM", 3, Sort::Oom),
];

pub fn between(before: &UsageResponse, now: &UsageResponse, filter: &str, sort: Sort) -> Vec<Row> {
    let elapsed = now.microseconds.saturating_sub(before.microseconds);
    let row = |usage: &Usage| {
        let container = usage.container.clone()?;
        let old = before
            .containers
            .iter()
            .find(|old| old.container.as_ref().is_some_and(|old| old.id == container.id));
        let used = old.and_then(|old| usage.cpu_microseconds?.checked_sub(old.cpu_microseconds?));
        let throttled = old.and_then(|old| {
            let periods = usage.periods.checked_sub(old.periods)?.max(1);
            Some(usage.throttled_periods.checked_sub(old.throttled_periods)? * 100 / periods)
        });
        Some(Row {
            namespace: container.namespace,
            pod: container.pod,
            container: container.container,
            id: container.id,
            state: container.state,
            cpu_millis: used.and_then(|used| (used * 1000).checked_div(elapsed)),
            cpu_limit_millis: usage.cpu_limit_millis,
            throttled_percent: throttled.filter(|_| usage.cpu_limit_millis.is_some()),
            memory_bytes: usage.memory_bytes,
            memory_limit_bytes: usage.memory_limit_bytes,
            swap_bytes: usage.swap_bytes,
            cpu_pressure: usage.cpu_pressure,
            memory_pressure: usage.memory_pressure,
            io_pressure: usage.io_pressure,
            drifts: usage.drifts,
            oom_kills: usage.oom_kills,
        })
    };
    let filter = filter.to_lowercase();
    let mut rows: Vec<_> = now
        .containers
        .iter()
        .filter_map(row)
        .filter(|row| row.name().to_lowercase().contains(&filter))
        .collect();
    rows.sort_by(|a, b| b.compare(a, sort).then_with(|| a.name().cmp(&b.name())));
    rows
}

impl Row {
    pub fn name(&self) -> String {
        plain(&format!("{}/{}/{}", self.namespace, self.pod, self.container))
    }

    fn pressures(&self) -> [Option<f64>; 3] {
        [self.cpu_pressure, self.memory_pressure, self.io_pressure]
    }

    fn compare(&self, other: &Self, sort: Sort) -> Ordering {
        let worst = |row: &Self| row.pressures().into_iter().flatten().fold(0.0, f64::max);
        let key = |row: &Self| match sort {
            Sort::Cpu => row.cpu_millis,
            Sort::Throttled => row.throttled_percent,
            Sort::Memory => row.memory_bytes,
            Sort::Swap => row.swap_bytes,
            Sort::Drift => Some(row.drifts),
            Sort::Oom => Some(row.oom_kills),
            Sort::Pressure | Sort::Name => None,
        };
        if sort == Sort::Pressure {
            worst(self).total_cmp(&worst(other))
        } else {
            key(self).cmp(&key(other))
        }
    }

    /// In the order of [`COLUMNS`], each with whether it calls for attention.
    pub fn cells(&self) -> [(String, bool); 7] {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let against = |used: Option<u64>, limit: Option<u64>, show: fn(u64) -> String| {
            let is_near = used.zip(limit).is_some_and(|(used, limit)| used >= limit - limit / 10);
            (format!("{}/{}", or_dash(used.map(show)), or_dash(limit.map(show))), is_near)
        };
        let pressures = self
            .pressures()
            .map(|percent| or_dash(percent.map(|percent| format!("{:.0}", percent.min(99.0)))));
        [
            against(self.cpu_millis, self.cpu_limit_millis, cpus),
            (
                or_dash(self.throttled_percent.map(|percent| format!("{percent}%"))),
                self.throttled_percent >= Some(25),
            ),
            against(self.memory_bytes, self.memory_limit_bytes, bytes),
            (or_dash(self.swap_bytes.map(bytes)), false),
            (
                pressures.join("/"),
                self.pressures().into_iter().flatten().any(|percent| percent >= 25.0),
            ),
            (self.drifts.to_string(), self.drifts > 0),
            (self.oom_kills.to_string(), self.oom_kills > 0),
        ]
    }
}

fn cpus(millis: u64) -> String {
    match millis {
        _ if millis.is_multiple_of(1000) => (millis / 1000).to_string(),
        ..10_000 => format!("{millis}m"),
        _ => format!("{}.{}", millis / 1000, millis % 1000 / 100),
    }
}

/// In at most five characters.
fn bytes(bytes: u64) -> String {
    let tenths = |power: u32| (u128::from(bytes) * 10 + (1 << (10 * power) >> 1)) >> (10 * power);
    let units = (0..).zip(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    match units.map(|(power, unit)| (tenths(power), unit)).find(|(tenths, _)| *tenths < 9995) {
        Some((tenths @ ..100, unit)) if tenths % 10 != 0 => {
            format!("{}.{}{unit}", tenths / 10, tenths % 10)
        }
        Some((tenths, unit)) => format!("{}{unit}", (tenths + 5) / 10),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_fit_their_columns() {
        assert_eq!(
            [0, 999, 1000, 64 << 20, 1023 << 20, 1536 << 20, u64::MAX].map(bytes),
            ["0", "999", "1Ki", "64Mi", "1Gi", "1.5Gi", "16Ei"]
        );
        assert_eq!([0, 500, 2000, 9999, 12_345].map(cpus), ["0", "500m", "2", "9999m", "12.3"]);
    }
}
