//! `cgwarden controller`

use std::net::{SocketAddr, TcpListener};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::{host::address, log::Log};
use crate::{
    controller::{self, ControllerProbes, Options},
    report::{self, LOG_BUFFER},
    source::kubernetes,
};

#[derive(Debug, clap::Args)]
pub struct Controller {
    /// The namespace of the agents' DaemonSet, and of the Lease [default: that of this pod or context]
    #[arg(long, env = "CGWARDEN_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
    /// Serves /metrics, /healthz and /readyz
    #[arg(long, env = "CGWARDEN_METRICS_ADDR", value_name = "ADDRESS", default_value = "127.0.0.1:9468", value_parser = address)]
    metrics_addr: SocketAddr,
    #[command(flatten)]
    log: Log,
}

impl Controller {
    pub async fn run(self) -> anyhow::Result<()> {
        self.log.start();
        LOG_BUFFER.spawn()?;
        let result = Box::pin(self.serve()).await;
        LOG_BUFFER.drain();
        result
    }

    async fn serve(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let config = kubernetes::configure().await.context("cannot use the Kubernetes API")?;
        let options = Options {
            namespace: self.namespace.unwrap_or_else(|| config.default_namespace.clone()),
            identity: format!(
                "{}-{}",
                std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim(),
                std::process::id()
            ),
        };
        let scrapes = TcpListener::bind(self.metrics_addr)
            .with_context(|| format!("cannot serve metrics on {}", self.metrics_addr))?;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), identity = options.identity, metrics = %scrapes.local_addr()?, "started");
        let probes = ControllerProbes::default();
        report::spawn_server(scrapes, probes.clone())?;
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        Box::pin(controller::run(config.try_into()?, options, probes, stop)).await;
        Ok(())
    }
}
