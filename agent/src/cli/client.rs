//! The connection to a running agent.

use std::{io, os::unix::net::UnixStream, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use cgwarden_model::identity::Target;
use cgwarden_proto::admin::admin_client::AdminClient;
use tonic::transport::{Channel, Endpoint};

#[derive(Debug, clap::Args)]
pub struct AdminSocket {
    /// The socket on which the agent answers commands
    #[arg(
        long,
        env = "CGWARDEN_ADMIN_SOCKET",
        value_name = "PATH",
        default_value = "/run/cgwarden/admin.sock"
    )]
    pub admin_socket: PathBuf,
}

impl AdminSocket {
    pub async fn connect(&self) -> anyhow::Result<AdminClient<Channel>> {
        let path = self.admin_socket.display();
        // Asked first, because the gRPC client buries the cause.
        match UnixStream::connect(&self.admin_socket) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(anyhow!("only root may use {path}"))
            }
            Err(error) => Err(anyhow!(
                "no agent answers at {path} ({error}); start one, or name its socket with --admin-socket"
            )),
            Ok(_) => Ok(()),
        }?;
        let channel = Endpoint::try_from(format!("unix://{path}"))?
            .connect()
            .await
            .with_context(|| format!("cannot connect to {path}"))?;
        Ok(AdminClient::new(channel).max_decoding_message_size(usize::MAX))
    }
}

/// The agent's own words, without the protocol's.
#[expect(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
pub fn refusal(status: tonic::Status) -> anyhow::Error {
    match status.code() {
        tonic::Code::Unknown | tonic::Code::Unavailable => {
            anyhow!("the connection to the agent was lost: {}", status.message())
        }
        _ => anyhow!("{}", status.message()),
    }
}

/// Checks a target on this side, so that a bad one is bad usage.
pub fn target(text: &str) -> Result<String, String> {
    Target::parse(text).map(|_| text.to_owned()).map_err(|invalid| invalid.0)
}

pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
