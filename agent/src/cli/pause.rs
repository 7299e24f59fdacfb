//! `cgwarden pause` and `resume`

use std::{
    io::{self, Write},
    time::Duration,
};

use cgwarden_proto::admin::{PauseRequest, ResumeRequest};

use super::{
    client::{AdminSocket, milliseconds, refusal, target},
    output::{Output, plain, print_json},
};

#[derive(Debug, clap::Args)]
pub struct Resume {
    /// namespace/pod, namespace/pod/container, or the start of a container id [default: the whole node]
    #[arg(value_parser = target)]
    target: Option<String>,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Args)]
pub struct Pause {
    #[command(flatten)]
    what: Resume,
    /// Resume after this long, such as 1h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Pause {
    pub async fn run(self) -> anyhow::Result<()> {
        let (target, ttl_milliseconds) =
            (self.what.target.clone().unwrap_or_default(), self.ttl.map(milliseconds));
        let request = PauseRequest { target, ttl_milliseconds, reason: self.reason };
        let response =
            self.what.socket.connect().await?.pause(request).await.map_err(refusal)?.into_inner();
        let length = self.ttl.map_or("until it is resumed".into(), |ttl| {
            format!("for {}", humantime::format_duration(ttl))
        });
        Ok(self.what.say(&response, &format!("is paused {length}; hand edits stand"))?)
    }
}

impl Resume {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = ResumeRequest { target: self.target.clone().unwrap_or_default() };
        let response =
            self.socket.connect().await?.resume(request).await.map_err(refusal)?.into_inner();
        Ok(self.say(
            &response,
            if response.ended == 0 { "was not paused" } else { "is enforced again" },
        )?)
    }

    fn say(&self, response: &impl serde::Serialize, what: &str) -> io::Result<()> {
        if self.output.is_json() {
            return print_json(response);
        }
        writeln!(io::stdout(), "{} {what}.", plain(self.target.as_deref().unwrap_or("The node")))
    }
}
