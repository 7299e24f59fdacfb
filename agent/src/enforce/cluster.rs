//! What the Kubernetes API tells us.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    identity::{ManagedId, PodUid},
    policy::{Annotations, NodeInfo},
};

use super::{Engine, core::Core};
use crate::ledger::{Conventions, PodObject};

/// By namespace and name.
pub type PodObjects = BTreeMap<(String, String), PodObject>;

impl Engine {
    /// `None` for an object that is gone. What it said stays with the pod until that ends.
    pub fn set_pod_object(&self, name: (String, String), object: Option<PodObject>) {
        let mut core = self.0.lock();
        let Some(object) = object else { return drop(core.objects.remove(&name)) };
        let uid = object.uid.clone();
        core.objects.insert(name, object);
        core.follow_object(&uid);
    }

    pub fn set_pod_objects(&self, objects: PodObjects) {
        let mut core = self.0.lock();
        let uids: Vec<_> = objects.values().map(|object| object.uid.clone()).collect();
        core.objects = objects;
        for uid in uids {
            core.follow_object(&uid);
        }
    }

    pub fn edit_node(&self, edit: impl FnOnce(&mut NodeInfo)) {
        let mut core = self.0.lock();
        let mut node = NodeInfo::clone(&core.world.cluster);
        edit(&mut node);
        if node != *core.world.cluster {
            core.world.cluster = Arc::new(node);
            core.mark_meta_unsaved();
            core.resolve_all("the Node changed");
        }
    }

    /// Whether anything has been heard from the API server, in this run or a stored one.
    pub fn knows_cluster(&self) -> bool {
        *self.0.lock().world.cluster != NodeInfo::default()
    }
}

impl Core {
    /// The name has to match as well, because a static pod's uid comes from an annotation.
    pub fn follow_object(&mut self, uid: &PodUid) {
        let Some(pod) = self.ledger.pod_mut(uid) else { return };
        let object = self.objects.get(&(pod.namespace.clone(), pod.name.clone()));
        let known = pod.annotations.clone();
        if object.is_some_and(|object| object.uid == *uid && pod.update(object)) {
            self.ledger.mark_unsaved(ManagedId::Pod(uid.clone()));
            self.scribe_called = true;
            self.announce_annotations(uid, &known);
            self.resolve_family(uid, "the Pod changed");
        }
    }

    pub fn announce_annotations(&mut self, uid: &PodUid, known: &Annotations) {
        let Some(pod) = self.ledger.pod(uid) else { return };
        let with_koordinator = self.world.koordinator != Conventions::Ignored;
        let is_new = |problem: &&String| known.problems(true).all(|old| old != *problem);
        let new: Vec<_> =
            pod.annotations.problems(with_koordinator).filter(is_new).cloned().collect();
        let name = pod.name_of(None);
        for problem in new {
            self.warn(name.clone(), problem);
        }
    }
}
