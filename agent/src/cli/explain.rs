//! `cgwarden explain`

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use cgwarden_model::policy::{GROUP, VERSION};
use cgwarden_proto::admin::{Claim, ExplainRequest, ExplainResponse, Setting};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    client::{AdminSocket, refusal, target},
    output::{Output, has_colour, plain, print_json, readable, table},
};

#[derive(Debug, clap::Args)]
pub struct Explain {
    /// namespace/pod, namespace/pod/container, or the start of a container id
    #[arg(value_parser = target)]
    target: String,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Explain {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = ExplainRequest { target: self.target };
        let response =
            self.socket.connect().await?.explain(request).await.map_err(refusal)?.into_inner();
        if self.output.is_json() {
            return Ok(print_json(&Explained {
                managed_fields: managed_fields(&response.settings),
                response: &response,
            })?);
        }
        Ok(io::stdout().write_all(render(&response, has_colour()).as_bytes())?)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explained<'a> {
    #[serde(flatten)]
    response: &'a ExplainResponse,
    managed_fields: Vec<Value>,
}

/// Who owns which setting, in the form of an object's `metadata.managedFields`.
fn managed_fields(settings: &[Setting]) -> Vec<Value> {
    let mut managers: BTreeMap<_, (Option<&String>, Value)> = BTreeMap::new();
    for Setting { container, file, device, claims, .. } in settings {
        for Claim { manager, operation, time, .. } in claims.iter().filter(|claim| claim.owner) {
            let (newest, fields) = managers.entry((operation, manager)).or_default();
            *newest = time.as_ref().max(*newest);
            let cgroup = match container {
                Some(name) => &mut fields["f:containers"][format!("k:{}", json!({"name": name}))],
                None => &mut fields["f:pod"],
            };
            let leaf = &mut cgroup[format!("f:{file}")];
            match device {
                Some(device) => leaf[format!("k:{}", json!({"device": device}))] = json!({}),
                None => *leaf = json!({}),
            }
        }
    }
    let mut entries: Vec<_> = managers.into_iter().collect();
    entries.sort_by_key(|((operation, manager), (time, _))| (*operation, *time, *manager));
    let entry = |((operation, manager), (time, fields))| {
        json!({
            "manager": manager,
            "operation": operation,
            "apiVersion": format!("{GROUP}/{VERSION}"),
            "time": time,
            "fieldsType": "FieldsV1",
            "fieldsV1": fields,
        })
    };
    entries.into_iter().map(entry).collect()
}

pub fn render(response: &ExplainResponse, colour: bool) -> String {
    let ExplainResponse {
        namespace,
        pod,
        cgroup,
        containers,
        settings,
        sandbox_resources,
        sandbox_overhead,
        warnings,
        ..
    } = response;
    let of = |id: Option<&String>| {
        settings.iter().filter(|setting| setting.id.as_ref() == id).collect::<Vec<_>>()
    };
    let mut sections = Vec::new();
    if !of(None).is_empty() {
        let shown =
            [("sandbox resources", sandbox_resources), ("sandbox overhead", sandbox_overhead)];
        let notes =
            shown.into_iter().filter(|(_, values)| !values.is_empty()).map(|(what, values)| {
                let values: Vec<_> = values
                    .iter()
                    .map(|(file, value)| format!("{file}={}", readable(file, value)))
                    .collect();
                format!("{what}, not written: {}", values.join(" "))
            });
        sections.push((format!("Pod {namespace}/{pod}"), cgroup, of(None), notes.collect()));
    }
    for container in containers {
        let title =
            format!("Container {namespace}/{pod}/{}: {}", container.container, container.state);
        sections.push((title, &container.cgroup, of(Some(&container.id)), Vec::new()));
    }
    let sections = sections.into_iter().map(|(title, cgroup, settings, notes)| {
        let cgroup = plain(cgroup.as_deref().unwrap_or("(no cgroup found)"));
        format!("{}\n{cgroup}\n\n{}", plain(&title), render_settings(&settings, notes, colour))
    });
    let notes = warnings
        .iter()
        .map(|warning| format!("Note: {}\n", plain(warning)))
        .reduce(|all, note| all + &note);
    sections.chain(notes).collect::<Vec<_>>().join("\n")
}

/// One line of the stack of claims on a file.
fn describe_claim(file: &str, claim: &Claim) -> String {
    let Claim { manager, value, owner, time, expires, reason, .. } = claim;
    let value =
        value.as_ref().map_or("nothing that can be met".into(), |value| readable(file, value));
    let part = |words: &str, text: &Option<String>| {
        text.as_ref().map(|text| format!("{words}{text}")).unwrap_or_default()
    };
    let mark = if *owner { '*' } else { ' ' };
    format!(
        "  {mark} {manager}: {value}{}{}{}",
        part(" since ", time),
        part(" until ", expires),
        part(", because: ", reason)
    )
}

fn render_settings(settings: &[&Setting], mut notes: Vec<String>, colour: bool) -> String {
    let row = |setting: &&Setting| {
        let show = |value: &Option<String>| {
            value.as_ref().map(|value| readable(&setting.file, value)).unwrap_or_default()
        };
        let Setting { file, wanted, actual, effective, managers, state, .. } = setting;
        [
            file.clone(),
            show(wanted),
            show(actual),
            show(effective),
            state.clone(),
            managers.join(" > "),
        ]
    };
    let table = table(
        ["FILE", "WANTED", "ACTUAL", "EFFECTIVE", "STATE", "MANAGERS"],
        settings.iter().map(row),
        colour,
    );

    let window = settings.iter().find_map(|setting| setting.window.as_ref());
    notes.extend(window.map(|window| {
        format!("The {window} window is open: what the runtime writes now is not drift")
    }));
    for Setting { file, state, reason, last_drift, claims, .. } in settings {
        if claims.len() > 1
            || claims.iter().any(|claim| claim.expires.is_some() || claim.reason.is_some())
        {
            notes.push(format!("Claims on {file}, the highest first:"));
            notes.extend(claims.iter().map(|claim| describe_claim(file, claim)));
        }
        notes.extend(reason.iter().map(|reason| format!("{file} is {state}: {reason}")));
        notes.extend(last_drift.iter().map(|drift| {
            let writer = drift.writer.as_deref().unwrap_or("an unknown process");
            format!(
                "{file} last drifted at {}: {writer} wrote {}",
                drift.time,
                readable(file, &drift.found)
            )
        }));
    }
    let gap = if notes.is_empty() { "" } else { "\n" };
    notes.iter().fold(table + gap, |text, note| text + &plain(note) + "\n")
}
