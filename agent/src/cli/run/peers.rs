//! The programs that the agent connects to: the runtime, systemd and the API server.

use std::{convert::Infallible, path::PathBuf, time::Duration};

use anyhow::Context;
use cgwarden_model::policy::NodeInfo;
use tokio::{sync::Notify, time::timeout};

use super::flags::Run;
use crate::{
    cgroup::Tree,
    cli::host::Kubernetes,
    engine::{self, Engine},
    source::{awaited_socket::AwaitedSocket, cri::Cri, gates, kubernetes, nri},
};

/// How long the agent waits for one peer at startup before it goes on to the next.
const PEER_STARTUP_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Peers {
    nri: Vec<PathBuf>,
    cri: Vec<PathBuf>,
    pub dbus: Vec<PathBuf>,
    /// The configuration of the Kubernetes client, and the name of this node.
    cluster: Option<(kube::Config, String)>,
    with_topology: bool,
}

impl Peers {
    pub async fn find(
        flags: &Run,
        tree: &Tree,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        let (host, is_node) = (&flags.host, !tree.is_plain_folder());
        let cluster = match host.kubernetes {
            Kubernetes::On => Some(host.cluster().await?),
            _ if host.has_cluster(is_node) => {
                host.cluster().await.map_err(|error| warnings.push(format!("{error:#}"))).ok()
            }
            _ => None,
        };
        Ok(Self {
            nri: host.nri_sockets(is_node),
            cri: host.cri_sockets(is_node),
            dbus: host.dbus_sockets(is_node),
            cluster,
            with_topology: flags.koordinator,
        })
    }

    pub fn has_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// Whether the Kubernetes client runs another program to get its credentials.
    pub fn runs_programs(&self) -> bool {
        self.cluster.as_ref().is_some_and(|(kube::Config { auth_info, .. }, _)| {
            auth_info.exec.is_some() || auth_info.auth_provider.is_some()
        })
    }

    /// Starts the engine and the threads that talk to the peers. The returned future runs the NRI
    /// plugin and the CRI client, so the caller must await it.
    pub fn start(self, engine: &Engine) -> anyhow::Result<impl Future<Output = Infallible>> {
        let is_new = engine.read(|state| **state.context.cluster() == NodeInfo::default());
        let follow =
            |(config, node)| kubernetes::follow(engine.clone(), config, node, self.with_topology);
        let (cluster, listed) =
            self.cluster.map(follow).transpose().context("cannot use the Kubernetes API")?.unzip();
        let cri = Cri::new(engine.clone(), self.cri);
        nri::expect(engine, &self.nri);
        let nri_socket = AwaitedSocket::new(self.nri);
        engine::start(engine)?;
        gates::spawn(engine.clone(), cluster)?;
        Ok(async move {
            // Wait for the first lists from the cluster. A container that is tracked before its
            // policies are loaded would briefly lose their values.
            if is_new && let Some(listed) = listed {
                let _ = timeout(PEER_STARTUP_TIMEOUT, listed).await;
            }
            // If no container is known, query CRI before connecting to NRI. Only CRI can
            // distinguish an earlier agent's edits from kubelet's values.
            let cri_round_done = Notify::new();
            let plugin = async {
                if engine.read(|state| state.ledger.containers().len() == 0) {
                    let _ = timeout(PEER_STARTUP_TIMEOUT, cri_round_done.notified()).await;
                }
                nri::run(engine, &cri, &nri_socket).await
            };
            tokio::select! {
                biased;
                never = plugin => never,
                never = cri.run(|| cri_round_done.notify_one()) => never,
            }
        })
    }
}
