//! Tables for people, and JSON for programs.

use std::io::{self, Write};

use serde::Serialize;

use crate::setting::{Bandwidth, DEFAULT_PERIOD, File, Limit, Quantity};

#[derive(Debug, clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

/// Prints rows in aligned columns.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let cleaned = rows
        .into_iter()
        .map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { plain(&cell) }));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(cleaned).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut out = io::stdout().lock();
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

/// Text that cannot move the cursor, start a line or turn the writing around.
pub fn plain(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if is_active(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// A kernel value as people write it: `64Mi` and `500m`.
pub fn readable(file: &str, value: &str) -> String {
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
                    .map(|period| format!(" per {:?}", std::time::Duration::from_micros(period)))
                    .unwrap_or_default(),
        )
    };
    match File::named(file) {
        Some(File::CpuMax) => Bandwidth::parse(value).ok().and_then(cpus),
        Some(file) if file.holds_bytes() && value == "-1" => Some("max".into()),
        Some(file) if file.holds_bytes() => value.parse().ok().map(Quantity::show_bytes),
        _ => None,
    }
    .unwrap_or_else(|| if value.is_empty() { "\"\"".into() } else { value.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_shown_as_people_write_them() {
        assert_eq!(readable("memory.max", "67108864"), "64Mi");
        assert_eq!(readable("cpu.max", "50000 100000"), "500m");
        assert_eq!(readable("cpu.max", "20000 10000"), "2 per 10ms");
        assert_eq!(readable("pids.max", "4096"), "4096");
    }

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(plain("é\x1b[2J\n\u{202e}"), "é\\u{1b}[2J\\n\\u{202e}");
    }
}
