//! Makes untrusted text safe to use as the value of a metric label.

/// Replaces control characters, and backslashes too, because the exporter does not escape those.
pub(super) fn label(text: &str) -> String {
    text.replace(|c: char| c.is_control() || c == '\\', "?")
}
