//! Makes single names and values fit for a terminal.

use cgwarden_model::{setting::File, text::escape_controls};

/// Escapes the characters that could move the cursor, start a line or reverse the direction of the
/// text.
pub fn plain(text: &str) -> String {
    escape_controls(text)
}

/// Formats a kernel value as people write it, such as `64Mi`. The value of a file that this version
/// does not know is returned as it is.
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
