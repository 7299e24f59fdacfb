//! `cgwarden diff`

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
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
use crate::{document::MAX_FILE_BYTES, source::files};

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
            for path in if given.is_dir() { files::list(&given)? } else { vec![given] } {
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

/// Enough of it for the agent to say that it is too large.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}
