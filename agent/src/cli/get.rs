//! `cgwarden get`

use cgwarden_proto::admin::{Container, GetRequest};

use super::{
    client::{AdminSocket, refusal},
    output::{Output, print_json, print_table},
};

#[derive(Debug, clap::Args)]
pub struct Get {
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Get {
    pub async fn run(self) -> anyhow::Result<()> {
        let containers = self
            .socket
            .connect()
            .await?
            .get(GetRequest {})
            .await
            .map_err(refusal)?
            .into_inner()
            .containers;
        if self.output.is_json() {
            return Ok(print_json(&containers)?);
        }
        if containers.is_empty() {
            eprintln!("No containers are tracked.");
            return Ok(());
        }
        let row = |c: Container| {
            [c.namespace, c.pod, c.container, c.id.chars().take(12).collect(), c.state]
        };
        Ok(print_table(
            ["NAMESPACE", "POD", "CONTAINER", "ID", "STATE"],
            containers.into_iter().map(row),
        )?)
    }
}
