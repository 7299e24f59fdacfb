//! `cgwarden events`

use std::{
    io::{self, Write},
    time::Duration,
};

use cgwarden_model::{event::Detail, identity::Process};
use cgwarden_proto::admin::EventsRequest;
use clap::builder::PossibleValuesParser;
use serde::Deserialize;
use serde_json::Value;

use super::{
    client::{AdminSocket, milliseconds, refusal, target},
    output::{Output, plain, readable},
};

#[derive(Debug, clap::Args)]
pub struct Events {
    /// namespace/pod, namespace/pod/container, or the start of a container id
    #[arg(value_parser = target)]
    target: Option<String>,
    /// Only events of this type; may be repeated
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = PossibleValuesParser::new(Detail::TYPES))]
    types: Vec<String>,
    /// Only events newer than this, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Keep printing events as they happen
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Events {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = EventsRequest {
            types: self.types,
            since_milliseconds: self.since.map(milliseconds),
            target: self.target.unwrap_or_default(),
            follow: self.follow,
        };
        let mut stream =
            self.socket.connect().await?.events(request).await.map_err(refusal)?.into_inner();
        while let Some(event) = stream.message().await.map_err(refusal)? {
            let line = if self.output.is_json() {
                event.json
            } else {
                plain(&describe(&serde_json::from_str(&event.json)?))
            };
            writeln!(io::stdout(), "{line}")?;
        }
        Ok(())
    }
}

/// Reads the JSON loosely, because the history can hold events of another version.
fn describe(event: &Value) -> String {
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
        "drift" => format!(
            "{writer} set {file} to {}; {}, wanted {}{because}",
            value("found"),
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
        "oom" => describe_kill(event),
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
    let name: Vec<_> = ["namespace", "pod", "container"]
        .into_iter()
        .map(text)
        .filter(|part| !part.is_empty())
        .collect();
    let name = if name.is_empty() { String::new() } else { name.join("/") + ": " };
    format!("{}  {kind:10}  {name}{what}", text("time"))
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
        Some("ancestor") => "at a limit above the pod".into(),
        Some("node") => "when the node ran out of memory".into(),
        _ => "at an unknown limit".into(),
    };
    format!(
        "killed {victims} {limit}; the container {}",
        if event["fatal"] == true { "ended" } else { "lives on" }
    )
}
