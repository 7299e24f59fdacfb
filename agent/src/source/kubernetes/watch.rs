//! Watches that survive an outage of the API server, and warn about it once.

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

/// The kinds that must be listed before the agent decides anything. The CRD of any other kind may
/// be missing.
const REQUIRED_KINDS: [&str; 3] = ["cgrouppolicies", "nodes", "pods"];

/// A watch that recovers from a failure sends no event to show it. If a failing watch is silent for
/// this long, it is restarted with a new list.
const RELIST_AFTER: Duration = Duration::from_secs(30);

/// The client and the state that all watches share.
pub struct WatchContext {
    pub engine: Engine,
    pub client: Client,
    pub node: String,
    /// This is notified when a pod of this node is a member of a KubeDirector cluster.
    pub has_member: Notify,
    failing: RefCell<BTreeSet<String>>,
    unlisted: RefCell<(BTreeSet<&'static str>, Option<oneshot::Sender<()>>)>,
}

/// The objects of one kind by namespace and name, reduced to the fields that the agent uses.
pub type Objects<T> = BTreeMap<(String, String), T>;

pub enum Change<T> {
    /// One object has changed. The value is `None` if the object was deleted.
    One((String, String), Option<T>),
    All(Objects<T>),
}

impl<T> Change<T> {
    pub fn apply(self, cache: &mut Objects<T>) {
        match self {
            Self::One(name, Some(object)) => drop(cache.insert(name, object)),
            Self::One(name, None) => drop(cache.remove(&name)),
            Self::All(all) => *cache = all,
        }
    }
}

/// Returns an object as a document, without its status and without the metadata that changes even
/// when the spec does not.
pub fn document(
    kind: Kind,
    DynamicObject { metadata, data, .. }: &DynamicObject,
) -> Option<Arc<Tree>> {
    let mut names = json!({"name": metadata.name.as_ref()?});
    if let Some(namespace) = &metadata.namespace {
        names["namespace"] = json!(namespace);
    }
    let mut whole = json!({"apiVersion": kind.api_versions()[0], "kind": kind.name(), "metadata": names, "spec": data["spec"]});
    // A field that has slipped out of a policy's spec must make the policy invalid.
    for (name, value) in data.as_object().into_iter().flatten() {
        if kind == Kind::Policy && name != "status" {
            whole[name] = value.clone();
        }
    }
    Some(Arc::new(whole.into()))
}

pub fn resource(group: &str, version: &str, kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}

impl WatchContext {
    pub fn new(engine: Engine, client: Client, node: String, listed: oneshot::Sender<()>) -> Self {
        let unlisted = RefCell::new((REQUIRED_KINDS.into(), Some(listed)));
        Self {
            engine,
            client,
            node,
            has_member: Notify::new(),
            failing: RefCell::default(),
            unlisted,
        }
    }

    /// Watches one kind of object, and never returns. During a relist, no object is removed until
    /// the new list is complete.
    pub async fn watch<K, T>(
        &self,
        resource: &ApiResource,
        fields: &str,
        convert: impl Fn(K) -> Option<T>,
        mut on_change: impl FnMut(Change<T>),
    ) where
        K: Resource<DynamicType = ApiResource> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api: Api<K> = Api::all_with(self.client.clone(), resource);
        // List from the API server's cache. Otherwise a list by node would read every pod from
        // etcd.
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
            let idle_timeout = if is_failing { RELIST_AFTER } else { Duration::MAX };
            let Ok(Some(event)) = timeout(idle_timeout, events.next()).await else {
                events = start();
                continue;
            };
            match event {
                Ok(Event::Init) => {
                    list.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    list.extend(Some(name(&object)).zip(convert(object)))
                }
                Ok(Event::InitDone) => {
                    on_change(Change::All(std::mem::take(&mut list)));
                    self.note_listed(kind);
                }
                Ok(Event::Apply(object)) => on_change(Change::One(name(&object), convert(object))),
                Ok(Event::Delete(object)) => on_change(Change::One(name(&object), None)),
                // The resource version has expired, and the watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    // If the CRD is not installed, there are no objects of this kind.
                    if is_crd_missing(&error) {
                        on_change(Change::All(Objects::new()));
                        self.note_listed(kind);
                    }
                    if !is_crd_missing(&error) || REQUIRED_KINDS.contains(&kind) {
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
        if kinds.is_empty() {
            // Dropping the sender wakes the task that waits for the first lists.
            *listed = None;
        }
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

fn is_crd_missing(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
}
