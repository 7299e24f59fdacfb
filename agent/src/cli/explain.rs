//! `cgwarden explain`

use std::io::{self, Write};

use cgwarden_proto::admin::{ExplainRequest, ExplainResponse, Setting};

use super::{
    client::{AdminSocket, refusal, target},
    output::{Output, plain, print_json, print_table, readable},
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
        Ok(if self.output.is_json() { print_json(&response) } else { print(&response) }?)
    }
}

fn print(response: &ExplainResponse) -> io::Result<()> {
    let ExplainResponse {
        namespace,
        pod,
        cgroup,
        containers,
        settings,
        sandbox_resources,
        sandbox_overhead,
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
    for (index, (title, cgroup, settings, notes)) in sections.into_iter().enumerate() {
        let gap = if index == 0 { "" } else { "\n" };
        writeln!(
            io::stdout(),
            "{gap}{}\n{}\n",
            plain(&title),
            plain(cgroup.as_deref().unwrap_or("(no cgroup found)"))
        )?;
        print_settings(&settings, notes)?;
    }
    Ok(())
}

fn print_settings(settings: &[&Setting], mut notes: Vec<String>) -> io::Result<()> {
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
    print_table(
        ["FILE", "WANTED", "ACTUAL", "EFFECTIVE", "STATE", "MANAGERS"],
        settings.iter().map(row),
    )?;

    let window = settings.iter().find_map(|setting| setting.window.as_ref());
    notes.extend(window.map(|window| {
        format!("The {window} window is open: what the runtime writes now is not drift")
    }));
    for Setting { file, state, reason, last_drift, .. } in settings {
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
    let gap = |index| if index == 0 { "\n" } else { "" };
    notes
        .iter()
        .enumerate()
        .try_for_each(|(index, note)| writeln!(io::stdout(), "{}{}", gap(index), plain(note)))
}
