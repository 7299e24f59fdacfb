//! `cgwarden events`

use std::{
    io::{self, Write},
    time::Duration,
};

use cgwarden_client::{events::EventFilter, render};
use cgwarden_model::event::Detail;
use clap::builder::PossibleValuesParser;

use super::{
    client::{AdminSocket, target},
    output::Output,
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
        let Self { target, types, since, follow, socket, output } = self;
        let filter = EventFilter { target, types, since, follow };
        let mut stream = socket.connect().await?.events(filter).await?;
        while let Some(event) = stream.next().await? {
            let line = if output.is_json() { event.json } else { render::event(&event.parse()?) };
            // A closed pipe must end the command, which would otherwise follow events forever.
            writeln!(io::stdout(), "{line}")?;
        }
        Ok(())
    }
}
