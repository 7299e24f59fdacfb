//! `cgwarden restore`

use std::io::{self, Write};

use anyhow::ensure;
use cgwarden_proto::admin::{KeptPod, RestoreRequest, RestoreResponse};

use super::{
    changes,
    client::{AdminSocket, refusal},
    output::{Output, Stdout, print_json, print_table},
};

#[derive(Debug, clap::Args)]
pub struct Restore {
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Restore {
    pub async fn run(self) -> anyhow::Result<()> {
        let response = self
            .socket
            .connect()
            .await?
            .restore(RestoreRequest {})
            .await
            .map_err(refusal)?
            .into_inner();
        if self.output.is_json() { print_json(&response) } else { print(&response) }?;
        ensure!(
            response.remaining.is_empty(),
            "some values cannot be put back yet; the agent keeps trying"
        );
        ensure!(
            response.untold.is_empty(),
            "systemd has not taken the values of {} yet; the agent keeps trying",
            response.untold.join(", ")
        );
        Ok(())
    }
}

fn print(RestoreResponse { restored, remaining, kept, .. }: &RestoreResponse) -> io::Result<()> {
    let all = [&restored[..], remaining].concat();
    if !all.is_empty() {
        changes::print(&all)?;
        writeln!(Stdout)?;
    }
    writeln!(
        Stdout,
        "{} of {} values are put back. The agent is paused until it is resumed.",
        restored.len(),
        all.len()
    )?;
    if kept.is_empty() {
        return Ok(());
    }
    writeln!(
        Stdout,
        "\nThe runtime keeps our values for these containers until their pods are recreated:\n"
    )?;
    let row = |KeptPod { namespace, pod, container, settings }: &KeptPod| {
        [format!("{namespace}/{pod}/{container}"), settings.join(", ")]
    };
    print_table(["TARGET", "SETTINGS"], kept.iter().map(row))
}
