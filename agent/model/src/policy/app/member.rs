//! The labels that KubeDirector puts on the pods of a cluster.

use std::collections::BTreeMap;

/// A pod's membership in a KubeDirector cluster, according to its labels.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    /// The name of the `KubeDirectorApp`.
    pub app: &'a str,
    /// The id of the pod's role.
    pub role: &'a str,
    catalog: Option<&'a str>,
}

impl<'a> Member<'a> {
    /// The name of the container that runs the application.
    pub const CONTAINER: &'static str = "app";

    /// Reads the labels. Returns `None` if the pod is not a member of a cluster.
    pub fn of(labels: &'a BTreeMap<String, String>) -> Option<Self> {
        Some(Self {
            app: labels.get("kubedirector.hpe.com/kdapp")?,
            role: labels.get("kubedirector.hpe.com/role")?,
            catalog: labels.get("kubedirector.hpe.com/appCatalog").map(String::as_str),
        })
    }

    /// Returns the namespaces in which to look for the app, in order. `local` is the pod's
    /// namespace, and `system` is KubeDirector's.
    pub fn namespaces<'b>(self, local: &'b str, system: &'b str) -> Vec<&'b str> {
        match self.catalog {
            Some("local") => vec![local],
            Some("system") => vec![system],
            _ => vec![local, system],
        }
    }
}
