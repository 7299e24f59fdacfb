//! `cgwarden diff`

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use cgwarden_proto::admin::DiffRequest;

use super::{
    changes,
    client::{AdminSocket, refusal},
    output::Output,
};
use crate::source::files;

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
        let mut files = BTreeMap::new();
        for given in self.paths {
            let listed = if given.is_dir() { files::list(&given) } else { Ok(vec![given.clone()]) };
            for path in listed.with_context(|| format!("cannot list {}", given.display()))? {
                let name = path.display().to_string();
                files.insert(
                    name.clone(),
                    read(&path).with_context(|| format!("cannot read {name}"))?,
                );
            }
        }
        let changes = self
            .socket
            .connect()
            .await?
            .diff(DiffRequest { files })
            .await
            .map_err(refusal)?
            .into_inner()
            .changes;
        changes::report(&changes, &self.output, "Nothing on this node would change.")?;
        Ok(if changes.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    if path == Path::new("-") { files::read(io::stdin()) } else { files::read(File::open(path)?) }
}
