//! Tables for people, and JSON for programs.

use std::io::{self, IsTerminal, Write};

use cgwarden_model::setting::File;
use serde::Serialize;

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

/// Standard output. If its reader goes away the command still ends, with its own exit code.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match io::stdout().write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(Stdout, "{}", serde_json::to_string_pretty(value)?)
}

/// Whether standard output is a terminal that wants colour.
pub fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty())
}

pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    Stdout.write_all(table(header, rows, has_colour()).as_bytes())
}

/// Rows in aligned columns. `colour` is for a column called STATE.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    colour: bool,
) -> String {
    let cleaned = rows
        .into_iter()
        .map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { plain(&cell) }));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(cleaned).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(header).map(|((cell, width), title)| {
            let code = match cell.as_str() {
                _ if !colour || title != "STATE" || cell == title => {
                    return format!("{cell:width$}");
                }
                "enforced" | "followed" | "restored" | "ok" => 32,
                "refused" | "contested" | "fail" => 31,
                _ => 33,
            };
            format!("\x1b[{code}m{cell}\x1b[0m{}", " ".repeat(width - cell.chars().count()))
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Text that cannot move the cursor, start a line or turn the writing around.
pub fn plain(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if is_active(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// A kernel value as people write it, for a file that this version may not know.
pub fn readable(file: &str, value: &str) -> String {
    File::named(file).map_or_else(|| value.into(), |file| file.readable(value))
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
