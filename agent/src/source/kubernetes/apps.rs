//! The cluster's `KubeDirectorApp` objects. They are only watched once this node has had a member.

use cgwarden_model::policy::{Kind, Loaded};
use kube::core::DynamicObject;

use super::watch::{Change, Link, Objects, document, resource};
use crate::engine::policies::load_cluster_objects;

pub async fn follow(link: &Link) {
    link.has_member.notified().await;
    let cut = |object: DynamicObject| {
        let name =
            format!("{}/{}", object.metadata.namespace.as_ref()?, object.metadata.name.as_ref()?);
        Some(Loaded {
            origin: Kind::App.cluster_origin(&name),
            documents: vec![Ok(document(Kind::App, &object)?)],
        })
    };
    let mut known = Objects::new();
    let take = |change: Change<Loaded>| {
        change.apply(&mut known);
        load_cluster_objects(&link.engine, Kind::App, known.values().cloned().collect());
    };
    link.watch(
        &resource("kubedirector.hpe.com", "v1beta1", Kind::App.name(), "kubedirectorapps"),
        "",
        cut,
        take,
    )
    .await;
}
