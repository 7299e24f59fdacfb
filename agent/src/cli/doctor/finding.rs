//! The result of one of the checks that `doctor` makes.

use serde::Serialize;

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    /// `ok`, `warn` if a feature is unavailable, or `fail` if the agent cannot do its job.
    pub state: &'static str,
    pub detail: String,
    pub advice: Option<&'static str>,
}

impl Finding {
    pub fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.into(), state: "ok", detail: detail.into(), advice: None }
    }

    pub fn warn(check: &str, detail: impl Into<String>, advice: &'static str) -> Self {
        Self { state: "warn", advice: Some(advice), ..Self::ok(check, detail) }
    }

    pub fn fail(check: &str, detail: impl Into<String>, advice: &'static str) -> Self {
        Self { state: "fail", ..Self::warn(check, detail, advice) }
    }
}
