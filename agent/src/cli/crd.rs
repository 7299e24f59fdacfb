//! `cgwarden crd`

use std::{
    io::{self, Write},
    process::ExitCode,
};

use cgwarden_model::policy;

use super::output::{Output, print_json};

#[derive(Debug, clap::Args)]
pub struct Crd {
    #[command(flatten)]
    output: Output,
}

impl Crd {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let definition = policy::definition();
        if self.output.is_json() {
            print_json(&definition)?;
        } else {
            io::stdout().write_all(serde_saphyr::to_string(&definition)?.as_bytes())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
