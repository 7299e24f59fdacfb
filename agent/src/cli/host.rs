//! The flags that say where things are on the node, which `run` and `doctor` share.
//!
//! `is_node` is false if a plain directory stands in for the cgroup tree. The machine's own runtime
//! and cluster are unrelated to such a tree, so they are used only if a flag names them.

use std::{
    fs,
    net::{AddrParseError, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use clap::ValueEnum;

use crate::source::kubernetes;

const NRI_SOCKETS: [&str; 1] = ["run/nri/nri.sock"];
const CRI_SOCKETS: [&str; 6] = [
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
    "run/containerd/containerd.sock",
    "run/cri-dockerd.sock",
];
/// A node in a container, such as kind's, has no system bus.
const DBUS_SOCKETS: [&str; 2] = ["run/dbus/system_bus_socket", "run/systemd/private"];

#[derive(Debug, clap::Args)]
#[expect(clippy::struct_field_names, reason = "each field names its flag")]
pub struct Host {
    /// Where the hook proxy looks for servers; used if it exists
    #[arg(
        long,
        env = "CGWARDEN_HOOK_REGISTRATION_DIR",
        value_name = "DIR",
        default_value = "/etc/runtime/hookserver.d"
    )]
    pub hook_registration_dir: PathBuf,
    /// The runtime's NRI socket, or off [default: /run/nri/nri.sock on the host, when it appears]
    #[arg(long, env = "CGWARDEN_NRI_SOCKET", value_name = "PATH")]
    pub nri_socket: Option<PathBuf>,
    /// The runtime's CRI socket, or off [default: the usual one that answers and has the most containers]
    #[arg(long, env = "CGWARDEN_CRI_SOCKET", value_name = "PATH")]
    pub cri_socket: Option<PathBuf>,
    /// The system bus, through which systemd is told of new values, or off [default: the host's, or else systemd's private socket]
    #[arg(long, env = "CGWARDEN_DBUS_SOCKET", value_name = "PATH")]
    pub dbus_socket: Option<PathBuf>,
    /// Whether the Kubernetes API is used
    #[arg(
        long,
        env = "CGWARDEN_KUBERNETES",
        value_enum,
        value_name = "WHEN",
        default_value = "auto"
    )]
    pub kubernetes: Kubernetes,
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "CGWARDEN_NODE_NAME", value_name = "NAME", value_parser = node_name)]
    pub node_name: Option<String>,
    /// The host's cgroup mount, or on v1 the folder of its mounts [default: found from the mounts]
    #[arg(long, env = "CGWARDEN_CGROUP_ROOT", value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,
    /// Where the host's files are, for the usual sockets and the device paths in policies
    #[arg(long, env = "CGWARDEN_HOST_ROOT", value_name = "DIR", default_value = "/")]
    pub host_root: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kubernetes {
    /// In a pod, or with KUBECONFIG
    Auto,
    /// Fail if it is not configured
    On,
    Off,
}

/// Validates a node name. The name goes into field selectors, where a comma would start another
/// selector.
fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.');
    if !is_plain || name.is_empty() {
        return Err("a node's name has letters, digits, - and .".into());
    }
    Ok(name)
}

impl Host {
    fn sockets(&self, given: Option<&PathBuf>, usual: &[&str], is_node: bool) -> Vec<PathBuf> {
        match given {
            Some(path) if path.as_os_str() == "off" => Vec::new(),
            Some(path) => vec![path.clone()],
            None if is_node => usual.iter().map(|path| self.host_root.join(path)).collect(),
            None => Vec::new(),
        }
    }

    pub fn nri_sockets(&self, is_node: bool) -> Vec<PathBuf> {
        self.sockets(self.nri_socket.as_ref(), &NRI_SOCKETS, is_node)
    }

    pub fn cri_sockets(&self, is_node: bool) -> Vec<PathBuf> {
        self.sockets(self.cri_socket.as_ref(), &CRI_SOCKETS, is_node)
    }

    pub fn dbus_sockets(&self, is_node: bool) -> Vec<PathBuf> {
        let has_systemd = is_node && self.host_root.join("run/systemd/system").is_dir();
        self.sockets(self.dbus_socket.as_ref(), &DBUS_SOCKETS, has_systemd)
    }

    pub fn has_cluster(&self, is_node: bool) -> bool {
        self.kubernetes == Kubernetes::On
            || self.kubernetes == Kubernetes::Auto && is_node && kubernetes::is_offered()
    }

    /// Returns the Kubernetes client's configuration and this node's name.
    pub async fn cluster(&self) -> anyhow::Result<(kube::Config, String)> {
        let config = kubernetes::configure().await.context("cannot use the Kubernetes API")?;
        let name = match &self.node_name {
            Some(name) => name.clone(),
            None => node_name(&fs::read_to_string("/proc/sys/kernel/hostname")?)
                .map_err(|why| anyhow!("cannot use the host name, so give --node-name: {why}"))?,
        };
        Ok((config, name))
    }
}

/// Parses a socket address. An IPv4 address may be in brackets too, so that one manifest works for
/// both IPv4 and IPv6.
pub fn address(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse().or_else(|_| text.replace(['[', ']'], "").parse())
}
