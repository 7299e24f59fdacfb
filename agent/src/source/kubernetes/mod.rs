//! The Kubernetes API: policies, this node and its pods come from it, and Events go to it.
//!
//! It has a thread of its own, so that TLS and JSON never hold up a hook.

pub mod access;
mod apps;
pub mod gates;
mod node;
mod notices;
mod pods;
mod policies;
mod watch;

use std::{io, thread};

use kube::{Client, Config, config::InferConfigError};
use tokio::sync::oneshot;

use self::{gates::Cluster, watch::Link};
use crate::engine::Engine;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] Box<InferConfigError>),
    #[error(transparent)]
    Client(#[from] Box<kube::Error>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether this process was given a cluster: it runs in a pod, or has a `KUBECONFIG`.
pub fn is_offered() -> bool {
    ["KUBERNETES_SERVICE_HOST", "KUBECONFIG"]
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
}

/// Finds the API server and the credentials, without calling it.
pub async fn configure() -> Result<Config, Error> {
    let config = Config::infer().await.map_err(Box::new)?;
    // This reads the certificates, so that what is wrong with them shows now. The client itself is
    // of no use to `follow`, because it is tied to the runtime that it is made in.
    Client::try_from(config.clone()).map_err(Box::new)?;
    Ok(config)
}

/// The future ends once the policies, the node and its pods have each been listed.
pub fn follow(
    engine: Engine,
    config: Config,
    node: String,
    with_topology: bool,
) -> Result<(Cluster, impl Future<Output = ()>), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let connected = {
        let _inside = runtime.enter();
        Client::try_from(config)
    };
    let client = match connected {
        Ok(client) => client,
        Err(error) => {
            // Dropping it would block, which the caller's runtime forbids.
            runtime.shutdown_background();
            return Err(Box::new(error).into());
        }
    };
    let cluster = Cluster { client: client.clone(), node: node.clone() };
    let (listed, awaited) = oneshot::channel();
    let link = Link::new(engine, client, node, listed);
    let run = move || {
        runtime.block_on(async {
            let topology = async {
                if with_topology {
                    node::follow_topology(&link).await
                }
            };
            tokio::join!(
                policies::follow(&link),
                pods::follow(&link),
                node::follow(&link),
                apps::follow(&link),
                topology,
                notices::post(&link)
            )
        });
    };
    thread::Builder::new().name("cgwarden-kube".into()).spawn(run)?;
    Ok((cluster, async { drop(awaited.await) }))
}
