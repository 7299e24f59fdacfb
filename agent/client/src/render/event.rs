//! Renders events as sentences.

use std::time::Duration;

use cgwarden_model::{event::UsageAtKill, identity::Process, setting::Quantity};
use serde::Deserialize;
use serde_json::Value;

use super::{plain, readable};

/// Renders an event as one line, without a line end.
///
/// Missing fields and unknown types are tolerated, because the history can contain events that
/// another version of the agent wrote.
pub fn event(event: &Value) -> String {
    let text = |field: &str| event[field].as_str().unwrap_or_default();
    let (file, kind) = (text("file"), text("type"));
    let value =
        |field: &str| event[field].as_str().map_or("-".into(), |value| readable(file, value));
    let because = event["reason"].as_str().map(|reason| format!(": {reason}")).unwrap_or_default();
    let writer = match event["writer"]["parent"].as_str() {
        Some(parent) => {
            let writer = &event["writer"];
            format!(
                "{} (pid {}), child of {parent},",
                writer["comm"].as_str().unwrap_or_default(),
                writer["pid"]
            )
        }
        None => "an unknown process".into(),
    };
    let what = match kind {
        "drift" if text("action") == "denied" => format!(
            "{writer} was denied a write to {file}{}, which stays at {}",
            event["count"].as_u64().map(|count| format!(" ({count} times)")).unwrap_or_default(),
            value("wanted")
        ),
        "drift" => format!(
            "{writer} set {file} to {}{}; {}, wanted {}{because}",
            value("found"),
            event["count"].as_u64().map(|count| format!(" ({count} times)")).unwrap_or_default(),
            text("action"),
            value("wanted")
        ),
        "change" => {
            let manager = event["manager"]
                .as_str()
                .map(|manager| format!(" for {manager}"))
                .unwrap_or_default();
            let from = if event["from"].is_null() {
                String::new()
            } else {
                format!(" from {}", value("from"))
            };
            let cause =
                event["cause"].as_str().map(|cause| format!(" ({cause})")).unwrap_or_default();
            format!("{file} goes{from} to {}, {}{manager}{cause}", value("to"), text("action"))
        }
        "operator" => {
            let ttl = event["ttl"]
                .as_u64()
                .map(|ttl| format!(" for {}", humantime::format_duration(Duration::from_secs(ttl))))
                .unwrap_or_default();
            let (manager, claim) = (text("manager"), format!("{file}={}", value("value")));
            match text("action") {
                "expired" if file.is_empty() => "the pause expired".into(),
                "expired" => format!("the claim of {manager} on {claim} expired"),
                "resized" => format!("a resize ended the claim of {manager} on {claim}"),
                action if file.is_empty() => format!("{action}{ttl}{because}"),
                action => format!("{manager} {action} {claim}{ttl}{because}"),
            }
        }
        "override" => describe_override(event),
        "oom" => describe_kill(event),
        "stall" => describe_stall(event),
        "contested" => {
            format!("{writer} keeps changing {file}; repairs are slowed to one a second")
        }
        "audit" => format!(
            "{file} is {}, and {} wants {}{because}",
            value("found"),
            text("manager"),
            value("wanted")
        ),
        "unenforced" | "enforced" => format!("{file} is {}{because}", text("state")),
        "collected" => format!("ended (trigger: {})", text("trigger")),
        "leftover" => format!("removed the empty cgroup {}", text("cgroup")),
        "policy" => format!("{} {}", text("policy"), text("action")),
        "rollout" => {
            let what = event["policy"].as_str().map_or("the readiness check".into(), |policy| {
                format!("the change of policy/{policy}")
            });
            let on = event["rule"].as_str().map(|rule| format!(" on {rule}")).unwrap_or_default();
            format!("{what} is {}{on}{because}", text("action"))
        }
        _ => text("message").into(),
    };
    let name: Vec<_> = ["tier", "namespace", "pod", "container"]
        .into_iter()
        .map(text)
        .filter(|part| !part.is_empty())
        .collect();
    let name = if name.is_empty() { String::new() } else { name.join("/") + ": " };
    plain(&format!("{}  {kind:10}  {name}{what}", text("time")))
}

/// Says in a sentence that an override has begun or ended. The event must have the type `override`.
pub fn describe_override(event: &Value) -> String {
    let text = |field: &str| event[field].as_str().unwrap_or_default();
    let settings = event["settings"].as_object().into_iter().flatten();
    let settings: Vec<_> = settings
        .map(|(file, value)| {
            format!("{file}={}", readable(file, value.as_str().unwrap_or_default()))
        })
        .collect();
    let ttl = Duration::from_secs(event["ttl"].as_u64().unwrap_or_default());
    let action = match text("action") {
        "started" => format!("started for {}", humantime::format_duration(ttl)),
        "ended" => format!("ended, because {}", text("cause")),
        other => other.into(),
    };
    format!(
        "override/{} ({}) {action}; requested by {}: {}",
        text("name"),
        settings.join(", "),
        text("requester"),
        text("reason")
    )
}

fn describe_kill(event: &Value) -> String {
    let known = Vec::deserialize(&event["victims"]).unwrap_or_default();
    let victims = Process::list(&known, event["count"].as_u64().unwrap_or_default());
    let amount = |limits: &Value| {
        let found = ["memory.max", "memory.limit_in_bytes"]
            .into_iter()
            .find_map(|file| Some(readable(file, limits[file].as_str()?)));
        found.map(|amount| format!(" of {amount}")).unwrap_or_default()
    };
    let limit = match event["limit"].as_str() {
        Some("container") => format!("at the container's limit{}", amount(&event["limits"])),
        Some("pod") => format!("at the pod's limit{}", amount(&event["pod_limits"])),
        Some("child") => format!(
            "at the limit{} of the container's own cgroup {}",
            amount(&event["child"]["limits"]),
            event["child"]["cgroup"].as_str().unwrap_or_default()
        ),
        Some("numa") => "when its NUMA nodes ran out of memory".into(),
        Some("ancestor") => "at a limit above the pod".into(),
        Some("node") => "when the node ran out of memory".into(),
        _ => "at an unknown limit".into(),
    };
    let fate = if event["fatal"] == true { "ended" } else { "lives on" };
    let rss = known.iter().filter_map(|victim| victim.rss).reduce(u64::saturating_add);
    let rss = rss.map(|rss| format!("RSS {}", Quantity::show_bytes(rss)));
    let usage = UsageAtKill::deserialize(&event["usage"]).ok().map(|usage| {
        let [anon, cache, shmem] = [usage.anon, usage.cache, usage.shmem].map(Quantity::show_bytes);
        format!("anon {anon}, cache {cache}, shmem {shmem}")
    });
    let amounts = rss.into_iter().chain(usage).reduce(|rss, usage| format!("{rss}; {usage}"));
    let amounts = amounts.map(|amounts| format!(" ({amounts})")).unwrap_or_default();
    format!("killed {victims} {limit}; the container {fate}{amounts}")
}

fn describe_stall(event: &Value) -> String {
    let [usage, high] =
        ["usage", "high"].map(|field| Quantity::show_bytes(event[field].as_u64().unwrap_or(0)));
    let pressure = event["pressure"].as_u64().map(|percent| format!(" at {percent}% pressure"));
    let fate = match event["reason"].as_str() {
        Some(reason) => format!("the value stays, because {reason}"),
        None => "the value is lifted".into(),
    };
    format!(
        "stalled{} with {usage} in use, above its memory.high of {high}; {fate}",
        pressure.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_drift_names_its_writer_and_both_values() {
        let drift = json!({
            "time": "T", "type": "drift", "namespace": "shop", "pod": "web", "container": "app",
            "file": "memory.max", "found": "max", "wanted": "67108864", "action": "repaired",
            "writer": {"comm": "tee\n", "pid": 7, "parent": "bash"},
        });
        assert_eq!(
            event(&drift),
            "T  drift       shop/web/app: tee\\n (pid 7), child of bash, set memory.max to max; repaired, wanted 64Mi"
        );
    }

    #[test]
    fn an_oom_kill_names_the_limit_on_cgroup_v1_too() {
        let kill = json!({
            "time": "T", "type": "oom", "count": 3, "victims": [{"pid": 9, "comm": "java"}],
            "limit": "pod", "pod_limits": {"memory.limit_in_bytes": "1073741824"}, "fatal": true,
        });
        assert_eq!(
            event(&kill),
            "T  oom         killed java (pid 9) and 2 more at the pod's limit of 1Gi; the container ended"
        );
    }

    #[test]
    fn an_event_of_an_unknown_type_shows_its_message() {
        assert_eq!(
            event(&json!({"time": "T", "type": "future", "message": "hi"})),
            "T  future      hi"
        );
    }
}
