//! This node's Node, and Koordinator's `NodeResourceTopology` for it.

use cgwarden_model::{
    identity::Name,
    policy::{NodeInfo, koordinator::Topology},
    setting::Quantity,
};
use kube::core::DynamicObject;

use super::watch::{Change, Link, resource};
use crate::engine::cluster::edit_node;

const CPU_RATIO: &str = "node.koordinator.sh/cpu-normalization-ratio";

/// The one object that a watch by name has, if any.
fn only<T>(change: Change<T>) -> Option<T> {
    match change {
        Change::One(_, object) => object,
        Change::All(objects) => objects.into_values().next(),
    }
}

pub async fn follow(link: &Link) {
    let cut = |node: DynamicObject| {
        let quantity = |text: Option<&str>| text?.parse::<Quantity>().ok();
        let ratio = node.metadata.annotations.as_ref().and_then(|all| all.get(CPU_RATIO));
        let memory = quantity(node.data["status"]["allocatable"]["memory"].as_str());
        Some(NodeInfo {
            cpu_ratio: quantity(ratio.map(String::as_str)).map(|ratio| ratio.millis()),
            allocatable_memory: memory.map(|memory| memory.rounded_up()),
            labels: node.metadata.labels.unwrap_or_default(),
            topology: None,
        })
    };
    let take = |change| match only(change) {
        Some(new) => edit_node(&link.engine, |node| {
            *node = NodeInfo { topology: node.topology.take(), ..new }
        }),
        None => link.engine.warn(
            Name::default(),
            format!("the cluster has no node {}; check --node-name", link.node),
        ),
    };
    let fields = format!("metadata.name={}", link.node);
    link.watch(&resource("", "v1", "Node", "nodes"), &fields, cut, take).await;
}

pub async fn follow_topology(link: &Link) {
    let cut = |object: DynamicObject| {
        Some(Topology::new(&object.metadata.annotations.unwrap_or_default()))
    };
    let mut known_problem = None;
    let take = |change| match only(change).transpose() {
        Ok(topology) => edit_node(&link.engine, |node| node.topology = topology),
        Err(problem)
            if known_problem.replace(String::clone(&problem)).as_ref() != Some(&problem) =>
        {
            link.engine
                .warn(Name::default(), format!("the last good CPU pools stay in force: {problem}"));
        }
        Err(_) => {}
    };
    let kind = resource(
        "topology.node.k8s.io",
        "v1alpha1",
        "NodeResourceTopology",
        "noderesourcetopologies",
    );
    link.watch(&kind, &format!("metadata.name={}", link.node), cut, take).await;
}
