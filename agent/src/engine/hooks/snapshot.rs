//! What one edit of a reply depends on, so that the reply can be made without the lock.

use std::sync::Arc;

use cgwarden_model::{
    identity::PodPath,
    policy::Manager,
    setting::{Curve, Node},
};

use crate::{
    cgroup::{ManagedDir, Tree},
    claims::Inputs,
    engine::read::{self, Ancestors},
    ledger::{Desired, Pod, Winner},
    plan::{self, Reply, ReplyInput},
};

/// Everything that one edit depends on, apart from the cgroup's files.
#[derive(Debug)]
pub struct Snapshot {
    pub input: ReplyInput,
    pod_path: Option<PodPath>,
    /// A container that is being created has none.
    dirs: Vec<ManagedDir>,
    node: Arc<Node>,
    curve: Curve,
}

impl Snapshot {
    pub fn new(input: ReplyInput, pod: &Pod, dirs: Vec<ManagedDir>, inputs: &Inputs<'_>) -> Self {
        let node = Arc::clone(inputs.context.node());
        Self { input, pod_path: pod.path.clone(), dirs, node, curve: inputs.curve }
    }

    /// Reads the files that the reply depends on, if there are any, and makes the reply.
    pub fn reply(&self, tree: &Tree) -> Reply {
        let Self { input, dirs, node, curve, .. } = self;
        let needs = plan::reply_needs(input, node);
        let values = needs.iter().map(|(key, value)| (key, Some(value)));
        let mut observed = read::read_files(tree, dirs, values, node, &Ancestors::None);
        if let Some(pod) = self.pod_path.as_ref().map(PodPath::as_str) {
            observed.parent =
                read::with_companions(&tree.caching(pod), pod, needs.iter().map(|(key, _)| key));
        }
        plan::reply(input, &observed, node, *curve)
    }

    /// Drops every claim but the runtime's. The reply then replaces earlier edits with kubelet's own
    /// values, and still keeps the runtime's write from failing or killing.
    pub fn without_claims(mut self) -> Self {
        let own = self.input.runtime.requested.iter().map(|(key, value)| {
            let winner = Winner::new(Manager::Runtime, value.clone());
            (key.clone(), Desired { winner: Some(winner), ..Desired::default() })
        });
        self.input.desired = own.collect();
        self
    }
}
