//! The programs that the agent connects to: the runtime, systemd and the API server.

use std::{convert::Infallible, fs, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use tokio::{sync::Notify, time::timeout};

use super::flags::{Kubernetes, Run, node_name};
use crate::{
    cgroup::Tree,
    enforce::Engine,
    source::{cri::Cri, kubernetes, nri},
};

const NRI_SOCKETS: [&str; 1] = ["run/nri/nri.sock"];
const CRI_SOCKETS: [&str; 4] = [
    "run/k3s/containerd/containerd.sock",
    "run/crio/crio.sock",
    "run/cri-dockerd.sock",
    "run/containerd/containerd.sock",
];
const DBUS_SOCKETS: [&str; 1] = ["run/dbus/system_bus_socket"];
/// How long a start waits for one peer before it goes on to the next.
const HEAD_START: Duration = Duration::from_secs(15);

pub struct Peers {
    nri: Vec<PathBuf>,
    cri: Vec<PathBuf>,
    pub dbus: Option<PathBuf>,
    /// With this node's name.
    cluster: Option<(kube::Config, String)>,
    with_topology: bool,
}

impl Peers {
    pub async fn find(
        flags: &Run,
        tree: &Tree,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        // A plain folder is not the cgroup tree of the runtime and the cluster that are at hand.
        let is_node = !tree.is_plain_folder();
        let sockets = |given: &Option<PathBuf>, usual: &[&str]| match given {
            Some(path) if path.as_os_str() == "off" => Vec::new(),
            Some(path) => vec![path.clone()],
            None => {
                usual.iter().filter(|_| is_node).map(|path| flags.host_root.join(path)).collect()
            }
        };
        let has_systemd =
            flags.dbus_socket.is_some() || flags.host_root.join("run/systemd/system").is_dir();
        let cluster = match flags.kubernetes {
            Kubernetes::On => Some(cluster(flags).await?),
            Kubernetes::Auto if is_node && kubernetes::is_offered() => {
                cluster(flags).await.map_err(|error| warnings.push(format!("{error:#}"))).ok()
            }
            Kubernetes::Auto | Kubernetes::Off => None,
        };
        Ok(Self {
            nri: sockets(&flags.nri_socket, &NRI_SOCKETS),
            cri: sockets(&flags.cri_socket, &CRI_SOCKETS),
            dbus: sockets(&flags.dbus_socket, &DBUS_SOCKETS).pop().filter(|_| has_systemd),
            cluster,
            with_topology: flags.koordinator,
        })
    }

    pub fn has_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// Call this before the engine starts, and then await the result.
    pub fn follow(self, engine: &Engine) -> anyhow::Result<impl Future<Output = Infallible>> {
        let is_new = !engine.knows_cluster();
        let follow =
            |(config, node)| kubernetes::follow(engine.clone(), config, node, self.with_topology);
        let listed =
            self.cluster.map(follow).transpose().context("cannot use the Kubernetes API")?;
        let cri = Cri::new(engine.clone(), self.cri);
        nri::expect(engine, &self.nri);
        Ok(async move {
            // A container that is taken up before its policies would lose their values for a moment.
            if let Some(listed) = listed.filter(|_| is_new) {
                let _ = timeout(HEAD_START, listed).await;
            }
            // Of the two, only CRI tells an earlier agent's edits from kubelet's values.
            let caught_up = Notify::new();
            let plugin = async {
                if engine.is_fresh() {
                    let _ = timeout(HEAD_START, caught_up.notified()).await;
                }
                nri::run(engine, &cri, &self.nri).await
            };
            tokio::select! {
                biased;
                never = plugin => never,
                never = cri.run(|| caught_up.notify_one()) => never,
            }
        })
    }
}

async fn cluster(flags: &Run) -> anyhow::Result<(kube::Config, String)> {
    let config = kubernetes::configure().await.context("cannot use the Kubernetes API")?;
    let name = match &flags.node_name {
        Some(name) => name.clone(),
        None => node_name(&fs::read_to_string("/proc/sys/kernel/hostname")?)
            .map_err(|why| anyhow!("cannot use the host name, so give --node-name: {why}"))?,
    };
    Ok((config, name))
}
