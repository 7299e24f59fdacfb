//! Renders the results of `pause` and `resume`.

use std::time::Duration;

use cgwarden_proto::admin::ResumeResponse;

use super::plain;

/// Confirms that a target, or the whole node, is paused.
pub fn paused(target: Option<&str>, ttl: Option<Duration>) -> String {
    let length = match ttl {
        Some(ttl) => format!("for {}", humantime::format_duration(ttl)),
        None => "until it is resumed".into(),
    };
    format!("{} is paused {length}; hand edits stand.\n", subject(target))
}

/// Confirms that a target, or the whole node, is no longer paused.
pub fn resumed(target: Option<&str>, response: &ResumeResponse) -> String {
    let outcome = if response.ended == 0 { "was not paused" } else { "is enforced again" };
    format!("{} {outcome}.\n", subject(target))
}

fn subject(target: Option<&str>) -> String {
    plain(target.unwrap_or("The node"))
}
