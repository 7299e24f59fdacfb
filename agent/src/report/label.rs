//! Makes untrusted text safe to use as the value of a metric label.

use cgwarden_model::text::escape_controls;

/// Escapes control characters. The exporter takes two backslashes for one, so each is doubled.
pub(super) fn label(text: &str) -> String {
    escape_controls(text).replace('\\', "\\\\")
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::formatting::sanitize_label_value;

    use super::*;

    #[test]
    fn a_label_shows_its_name_whole_and_has_no_control_character() {
        for (name, exported) in [
            ("wéb\u{202e}bew", r"wéb\\u{202e}bew"),
            ("a\nb\u{1b}", r"a\\nb\\u{1b}"),
            (r#"a\"b\"#, r#"a\\\"b\\"#),
        ] {
            assert_eq!(sanitize_label_value(&label(name)), exported);
        }
    }
}
