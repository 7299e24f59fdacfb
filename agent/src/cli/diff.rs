//! `cgwarden diff`

use std::{path::PathBuf, process::ExitCode};

use cgwarden_client::files;

use super::{
    client::AdminSocket,
    output::{Output, print_changes},
};

#[derive(Debug, clap::Args)]
pub struct Diff {
    /// Policy files or directories; - is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Diff {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let files = files::read_all(&self.paths)?;
        let changes = self.socket.connect().await?.diff(files).await?;
        print_changes(&changes, &self.output, "Nothing on this node would change.")?;
        Ok(if changes.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
