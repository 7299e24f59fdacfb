//! A watch that survives an outage of the API server.

use std::{collections::BTreeMap, convert::Infallible, fmt::Debug, time::Duration};

use futures_util::StreamExt;
use kube::{
    Api, Resource,
    runtime::{
        utils::Backoff,
        watcher::{self, DefaultBackoff, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

/// A watch that recovers from a failure sends no event to show it. If a failing watch is silent for
/// this long, it is restarted with a new list.
const RELIST_AFTER: Duration = Duration::from_secs(30);

/// The objects of one kind by namespace and name, reduced to the fields that are used.
pub type Objects<T> = BTreeMap<(String, String), T>;

/// What a watch has learnt.
pub enum Change<T> {
    /// One object has changed. The value is `None` if the object was deleted.
    One((String, String), Option<T>),
    /// A list is complete, and these are all of the objects.
    All(Objects<T>),
}

impl<T> Change<T> {
    /// Brings a cache up to date.
    pub fn apply(self, cache: &mut Objects<T>) {
        match self {
            Self::One(name, Some(object)) => drop(cache.insert(name, object)),
            Self::One(name, None) => drop(cache.remove(&name)),
            Self::All(all) => *cache = all,
        }
    }

    /// Returns the object of a watch that selects by name, or `None` if it does not exist.
    pub fn into_single(self) -> Option<T> {
        match self {
            Self::One(_, object) => object,
            Self::All(objects) => objects.into_values().next(),
        }
    }
}

/// Watches one kind of object, and never returns. An object for which `convert` returns `None` counts
/// as deleted. During a relist, no object is removed until the new list is complete.
pub async fn watch<K, T>(
    api: Api<K>,
    config: watcher::Config,
    convert: impl Fn(K) -> Option<T>,
    mut on_event: impl FnMut(Result<Change<T>, watcher::Error>),
) -> Infallible
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let start = || watcher::watcher(api.clone(), config.clone()).boxed_local();
    let name = |object: &K| {
        let meta = object.meta();
        (meta.namespace.clone().unwrap_or_default(), meta.name.clone().unwrap_or_default())
    };
    let (mut events, mut list, mut is_failing) = (start(), Objects::new(), false);
    // kube's `default_backoff` starts over at every event, even at the `Init` before a list that fails.
    let mut backoff = DefaultBackoff::default();
    loop {
        let idle_timeout = if is_failing { RELIST_AFTER } else { Duration::MAX };
        let Ok(Some(event)) = timeout(idle_timeout, events.next()).await else {
            events = start();
            continue;
        };
        let change = match event {
            Ok(Event::Init) => {
                list.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                list.extend(Some(name(&object)).zip(convert(object)));
                continue;
            }
            Ok(Event::InitDone) => Change::All(std::mem::take(&mut list)),
            Ok(Event::Apply(object)) => Change::One(name(&object), convert(object)),
            Ok(Event::Delete(object)) => Change::One(name(&object), None),
            Err(error) => {
                if !has_expired(&error) {
                    is_failing = !is_crd_missing(&error);
                    on_event(Err(error));
                }
                sleep(backoff.next().unwrap_or(RELIST_AFTER)).await;
                continue;
            }
        };
        is_failing = false;
        backoff.reset();
        on_event(Ok(change));
    }
}

/// Returns whether a watch has ended because its resource version is too old. The watcher then lists
/// again by itself.
fn has_expired(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::WatchError(status) if status.code == 410)
}

/// Returns whether a watch has failed because its kind is not installed.
pub fn is_crd_missing(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::ready};

    use http::{Request, Response};
    use k8s_openapi::api::core::v1::Node;
    use kube::{Client, client::Body};
    use serde_json::{Value, json};
    use tokio::time::Instant;

    use super::*;

    fn failure(code: u16) -> (u16, Value) {
        (code, json!({"status": "Failure", "code": code}))
    }

    fn page(next: &str) -> (u16, Value) {
        let metadata = json!({"resourceVersion": "1", "continue": next});
        (200, json!({"metadata": metadata, "items": [{"metadata": {"name": "a"}}]}))
    }

    /// Watches for ten minutes. Returns the time from each failure to the next, in whole seconds.
    async fn gaps(answer: impl Fn(&str) -> (u16, Value) + Send + 'static) -> Vec<u64> {
        let server = tower::service_fn(move |request: Request<Body>| {
            let (code, body) = answer(request.uri().query().unwrap());
            ready(Response::builder().status(code).body(Body::from(body.to_string().into_bytes())))
        });
        let api = Api::<Node>::all(Client::new(server, "default"));
        let failures = RefCell::new(Vec::new());
        let on_event = |event: Result<Change<()>, _>| {
            failures.borrow_mut().extend(event.is_err().then(Instant::now));
        };
        let watch = watch(api, watcher::Config::default(), |_| Some(()), on_event);
        timeout(Duration::from_mins(10), watch).await.unwrap_err();
        failures.borrow().windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_keeps_failing_is_retried_ever_more_slowly() {
        let fails_after_a_page = |part: &'static str, next: &'static str| {
            move |query: &str| if query.contains(part) { failure(500) } else { page(next) }
        };
        for (case, gaps) in [
            ("a missing CRD", gaps(|_| failure(404)).await),
            ("a missing right", gaps(|_| failure(403)).await),
            ("a broken server", gaps(|_| failure(500)).await),
            ("the second page", gaps(fails_after_a_page("continue=more", "more")).await),
            ("the watch", gaps(fails_after_a_page("watch=true", "")).await),
        ] {
            assert!(gaps[0] <= 1, "{case}: {gaps:?}");
            assert!(gaps[6..].iter().all(|gap| (30..=60).contains(gap)), "{case}: {gaps:?}");
        }
    }
}
