//! Watches that outlast the API server's absence, and say so once.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
    time::Duration,
};

use cgwarden_model::{document::Tree, identity::Name, policy::Kind};
use futures_util::StreamExt;
use kube::{
    Api, Client, Resource,
    core::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};

use crate::engine::Engine;

/// The kinds without which nothing should be decided. Any other may not be installed.
const NEEDED: [&str; 3] = ["cgrouppolicies", "nodes", "pods"];

/// A watch resumes after a failure with no event. After this much silence a list shows if it has.
const RELIST_AFTER: Duration = Duration::from_secs(30);

pub struct Link {
    pub engine: Engine,
    pub client: Client,
    pub node: String,
    /// Rung when a pod of this node is a member of a KubeDirector cluster.
    pub has_member: Notify,
    failing: RefCell<BTreeSet<String>>,
    unlisted: RefCell<(BTreeSet<&'static str>, Option<oneshot::Sender<()>>)>,
}

/// The objects of one kind, by namespace and name, cut down to what matters of them.
pub type Objects<T> = BTreeMap<(String, String), T>;

pub enum Change<T> {
    /// `None` if it was deleted.
    One((String, String), Option<T>),
    All(Objects<T>),
}

impl<T> Change<T> {
    pub fn apply(self, known: &mut Objects<T>) {
        match self {
            Self::One(name, Some(object)) => drop(known.insert(name, object)),
            Self::One(name, None) => drop(known.remove(&name)),
            Self::All(all) => *known = all,
        }
    }
}

/// An object without its status, and without the metadata that changes when nothing else does.
pub fn document(
    kind: Kind,
    DynamicObject { metadata, data, .. }: &DynamicObject,
) -> Option<Arc<Tree>> {
    let mut names = json!({"name": metadata.name.as_ref()?});
    metadata.namespace.iter().for_each(|namespace| names["namespace"] = json!(namespace));
    let whole = json!({"apiVersion": kind.api_versions()[0], "kind": kind.name(), "metadata": names, "spec": data["spec"]});
    Some(Arc::new(whole.into()))
}

pub fn resource(group: &str, version: &str, kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}

impl Link {
    pub fn new(engine: Engine, client: Client, node: String, listed: oneshot::Sender<()>) -> Self {
        let unlisted = RefCell::new((NEEDED.into(), Some(listed)));
        Self {
            engine,
            client,
            node,
            has_member: Notify::new(),
            failing: RefCell::default(),
            unlisted,
        }
    }

    /// Never ends. Nothing is taken away until a new list is whole.
    pub async fn watch<K, T>(
        &self,
        resource: &ApiResource,
        fields: &str,
        cut: impl Fn(K) -> Option<T>,
        mut take: impl FnMut(Change<T>),
    ) where
        K: Resource<DynamicType = ApiResource> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api: Api<K> = Api::all_with(self.client.clone(), resource);
        // From the API server's cache: a list by node would otherwise read every pod from etcd.
        let config = watcher::Config::default().fields(fields).any_semantic();
        let start =
            || watcher::watcher(api.clone(), config.clone()).default_backoff().boxed_local();
        let mut events = start();
        let name = |object: &K| {
            let meta = object.meta();
            (meta.namespace.clone().unwrap_or_default(), meta.name.clone().unwrap_or_default())
        };
        let (kind, mut list) = (resource.plural.as_str(), Objects::new());
        loop {
            let is_failing = self.failing.borrow().contains(kind);
            let patience = if is_failing { RELIST_AFTER } else { Duration::MAX };
            let Ok(Some(event)) = timeout(patience, events.next()).await else {
                events = start();
                continue;
            };
            match event {
                Ok(Event::Init) => {
                    list.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => list.extend(Some(name(&object)).zip(cut(object))),
                Ok(Event::InitDone) => {
                    take(Change::All(std::mem::take(&mut list)));
                    self.note_listed(kind);
                }
                Ok(Event::Apply(object)) => take(Change::One(name(&object), cut(object))),
                Ok(Event::Delete(object)) => take(Change::One(name(&object), None)),
                // The watch fell behind, and lists again.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    // Without its definition there are no such objects.
                    if is_undefined(&error) {
                        take(Change::All(Objects::new()));
                        self.note_listed(kind);
                    }
                    if !is_undefined(&error) || NEEDED.contains(&kind) {
                        self.note_failure(kind, &error);
                    }
                    continue;
                }
            }
            self.note_success(kind);
        }
    }

    fn note_listed(&self, kind: &str) {
        let (kinds, listed) = &mut *self.unlisted.borrow_mut();
        kinds.remove(kind);
        listed.take_if(|_| kinds.is_empty());
    }

    fn note_success(&self, kind: &str) {
        let mut failing = self.failing.borrow_mut();
        failing.remove(kind);
        self.engine.metrics().connected("kubernetes", failing.is_empty());
    }

    fn note_failure(&self, kind: &str, error: &watcher::Error) {
        self.engine.metrics().connected("kubernetes", false);
        if self.failing.borrow_mut().insert(kind.into()) {
            let message = format!(
                "cannot watch {kind} in the Kubernetes API, so what is known stays in force: {error}"
            );
            self.engine.warn(Name::default(), message);
        }
    }
}

fn is_undefined(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
}
