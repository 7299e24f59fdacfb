//! Writes results to standard output, as text or as JSON.

use std::io::{self, IsTerminal, Write};

use cgwarden_client::render;
use cgwarden_proto::admin::Change;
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

/// Standard output that ignores a closed pipe, so that the command still finishes and returns its
/// own exit code.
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

/// Returns whether standard output is a terminal and `NO_COLOR` is unset or empty.
pub fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty())
}

/// Writes rendered text, which has its own line ends, to standard output.
pub fn print_text(text: &str) -> io::Result<()> {
    Stdout.write_all(text.as_bytes())
}

/// Prints the result of `set`, `unset`, `apply` or `diff`. If there are no changes and the format
/// is text, `if_empty` goes to standard error.
pub fn print_changes(changes: &[Change], output: &Output, if_empty: &str) -> io::Result<()> {
    if output.is_json() {
        print_json(&changes)
    } else if changes.is_empty() {
        writeln!(io::stderr(), "{if_empty}")
    } else {
        print_text(&render::changes(changes, has_colour()))
    }
}
