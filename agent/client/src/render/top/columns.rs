//! The columns of `top`, and the text of their cells.

use crate::{
    render,
    usage::{Row, Sort},
};

/// One column between the name and the state.
pub(super) struct Column {
    pub title: &'static str,
    pub width: u16,
    pub sort: Option<Sort>,
    /// Whether a narrow terminal leaves it out.
    pub is_extra: bool,
}

const fn column(title: &'static str, width: u16, sort: Sort) -> Column {
    Column { title, width, sort: Some(sort), is_extra: false }
}

const fn extra(title: &'static str, width: u16) -> Column {
    Column { title, width, sort: None, is_extra: true }
}

pub(super) const COLUMNS: [Column; 10] = [
    column("CPU/LIM", 11, Sort::Cpu),
    column("THR", 4, Sort::Throttled),
    extra("POD-THR", 7),
    extra("BURST", 5),
    column("MEM/LIM", 11, Sort::Memory),
    extra("PEAK", 5),
    column("SWAP", 5, Sort::Swap),
    column("PSI c/m/i", 9, Sort::Pressure),
    column("DRIFT", 5, Sort::Drift),
    column("OOM", 3, Sort::Oom),
];

/// Renders the rows as a plain table, for output that is not a terminal.
pub fn table(rows: &[Row], colour: bool) -> String {
    let framed = |first: String, middle: [String; 10], last: String| -> [String; 12] {
        let mut all = [first].into_iter().chain(middle).chain([last]);
        std::array::from_fn(|_| all.next().unwrap_or_default())
    };
    let header =
        framed("CONTAINER".into(), COLUMNS.map(|column| column.title.into()), "STATE".into());
    let line = |row: &Row| framed(row.name(), cells(row).map(|(text, _)| text), row.state.clone());
    render::table(header.each_ref().map(String::as_str), rows.iter().map(line), colour)
}

/// Returns a row's cells in the order of [`COLUMNS`], each with whether it should be
/// highlighted.
pub(super) fn cells(row: &Row) -> [(String, bool); 10] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let against = |used: Option<u64>, limit: Option<u64>, show: fn(u64) -> String| {
        let is_near = used.zip(limit).is_some_and(|(used, limit)| used >= limit - limit / 10);
        (format!("{}/{}", or_dash(used.map(show)), or_dash(limit.map(show))), is_near)
    };
    let pressures = row
        .pressures()
        .map(|percent| or_dash(percent.map(|percent| format!("{:.0}", percent.min(99.0)))));
    let percent = |percent: Option<u64>| or_dash(percent.map(|percent| format!("{percent}%")));
    let throttled = |share: Option<u64>| (percent(share), share >= Some(25));
    [
        against(row.cpu_millis, row.cpu_limit_millis, cpus),
        throttled(row.worst_throttled_percent()),
        throttled(row.pod_throttled_percent),
        (percent(row.burst_percent), false),
        against(row.memory_bytes, row.memory_limit_bytes, bytes),
        (or_dash(row.memory_peak_bytes.map(bytes)), false),
        (or_dash(row.swap_bytes.map(bytes)), false),
        (pressures.join("/"), row.pressures().into_iter().flatten().any(|percent| percent >= 25.0)),
        (row.drifts.to_string(), row.drifts > 0),
        (row.oom_kills.to_string(), row.oom_kills > 0),
    ]
}

fn cpus(millis: u64) -> String {
    match millis {
        _ if millis.is_multiple_of(1000) => (millis / 1000).to_string(),
        ..10_000 => format!("{millis}m"),
        _ => format!("{}.{}", millis / 1000, millis % 1000 / 100),
    }
}

/// Formats a byte count in at most five characters.
fn bytes(bytes: u64) -> String {
    let tenths = |power: u32| (u128::from(bytes) * 10 + (1 << (10 * power) >> 1)) >> (10 * power);
    let suffixes = (0..).zip(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    match suffixes.map(|(power, suffix)| (tenths(power), suffix)).find(|(tenths, _)| *tenths < 9995)
    {
        Some((tenths @ ..100, suffix)) if tenths % 10 != 0 => {
            format!("{}.{}{suffix}", tenths / 10, tenths % 10)
        }
        Some((tenths, suffix)) => format!("{}{suffix}", (tenths + 5) / 10),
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
