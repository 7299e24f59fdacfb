//! Watches this node's Node object, and Koordinator's `NodeResourceTopology` for it.

use cgwarden_model::{
    identity::Name,
    policy::{NodeInfo, koordinator::Topology},
    setting::Quantity,
};
use kube::core::DynamicObject;

use super::watch::{Change, WatchContext, resource};
use crate::engine::cluster::edit_node;

const CPU_RATIO: &str = "node.koordinator.sh/cpu-normalization-ratio";

/// Returns the object of a watch that selects by name, or `None` if it does not exist.
fn single_object<T>(change: Change<T>) -> Option<T> {
    match change {
        Change::One(_, object) => object,
        Change::All(objects) => objects.into_values().next(),
    }
}

pub async fn follow(context: &WatchContext) {
    let convert = |node: DynamicObject| {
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
    let on_change = |change| match single_object(change) {
        Some(new) => edit_node(&context.engine, |node| {
            *node = NodeInfo { topology: node.topology.take(), ..new }
        }),
        None => context.engine.warn(
            Name::default(),
            format!("the cluster has no node {}; check --node-name", context.node),
        ),
    };
    let fields = format!("metadata.name={}", context.node);
    context.watch(&resource("", "v1", "Node", "nodes"), &fields, convert, on_change).await;
}

pub async fn follow_topology(context: &WatchContext) {
    let convert = |object: DynamicObject| {
        Some(Topology::new(&object.metadata.annotations.unwrap_or_default()))
    };
    let mut last_problem = None;
    let on_change = |change| match single_object(change).transpose() {
        Ok(topology) => edit_node(&context.engine, |node| node.topology = topology),
        Err(problem)
            if last_problem.replace(String::clone(&problem)).as_ref() != Some(&problem) =>
        {
            context
                .engine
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
    context.watch(&kind, &format!("metadata.name={}", context.node), convert, on_change).await;
}
