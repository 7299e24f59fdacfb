//! Watches the cluster's `CgroupPolicy` objects, and writes their status.

use std::{
    cell::RefCell,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, SystemTime},
};

use cgwarden_model::{
    document::Tree,
    policy::{GROUP, KIND, Kind, Loaded, Object, PLURAL, VERSION},
};
use kube::{
    Api,
    api::{Patch, PatchParams},
    core::DynamicObject,
};
use serde_json::{Value, json};
use tokio::{sync::Notify, time::sleep};

use super::watch::{Change, Objects, WatchContext, document, resource};
use crate::{backoff::Backoff, engine::policies::load_cluster_objects};

/// The longest that an agent waits before it writes a status.
const MAX_STATUS_DELAY: Duration = Duration::from_secs(5);
/// The exponent of the distribution of the delays. With this value the first writer is almost alone
/// among up to e^9, or about 8,000, agents.
const STEEPNESS: f64 = 9.0;
const RETRY: Backoff = Backoff::new(Duration::from_secs(30), Duration::from_mins(1));
const MAX_MESSAGE_LEN: usize = 4096;

struct CachedPolicy {
    /// The policy, without the metadata that changes even when the spec does not.
    document: Arc<Tree>,
    /// The patch that brings the status up to date. It is `None` if the status is current.
    patch: Option<Value>,
}

pub async fn follow(context: &WatchContext) {
    let kind = resource(GROUP, VERSION, KIND, PLURAL);
    let (cache, changed) = (RefCell::new(Objects::<CachedPolicy>::new()), Notify::new());

    let on_change = |change| {
        let mut cache = cache.borrow_mut();
        Change::apply(change, &mut cache);
        let load = |((_, name), policy): (&(String, String), &CachedPolicy)| {
            Loaded::new(Kind::Policy.cluster_origin(name), vec![Ok(policy.document.clone())])
        };
        load_cluster_objects(&context.engine, Kind::Policy, cache.iter().map(load).collect());
        changed.notify_one();
    };

    let api: Api<DynamicObject> = Api::all_with(context.client.clone(), &kind);
    let stale = || -> Vec<_> {
        let cache = cache.borrow();
        cache
            .iter()
            .filter_map(|((_, name), policy)| Some((name.clone(), policy.patch.clone()?)))
            .collect()
    };
    let write_statuses = async {
        let mut failures = 0_u32;
        loop {
            changed.notified().await;
            let noticed = stale();
            if noticed.is_empty() {
                continue;
            }
            sleep(delay(RandomState::new().hash_one(&context.node))).await;
            // A status that became stale during the delay is skipped here, and gets a delay of its
            // own.
            let version =
                |(name, patch): &(String, Value)| (name.clone(), patch["metadata"].clone());
            let is_due = |entry: &_| noticed.iter().any(|old| version(old) == version(entry));
            for (name, patch) in stale().into_iter().filter(is_due) {
                match api.patch_status(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
                    // Another agent wrote the status first, or the policy was changed or deleted.
                    Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                    Err(error) => {
                        tracing::warn!(policy = name, %error, "cannot write a policy's status");
                        failures = failures.saturating_add(1);
                        sleep(RETRY.delay(failures)).await;
                        changed.notify_one();
                        break;
                    }
                    Ok(_) => failures = 0,
                }
            }
        }
    };
    tokio::join!(context.watch(&kind, "", to_cached_policy, on_change), write_statuses);
}

fn to_cached_policy(object: DynamicObject) -> Option<CachedPolicy> {
    let document = document(Kind::Policy, &object)?;
    let DynamicObject { metadata, data, .. } = object;
    // Agents of two versions may disagree, so a generation's status is only written once.
    let is_stale = data["status"]["observedGeneration"].as_i64() != metadata.generation;
    let patch = is_stale.then(|| {
        let status = status(&document, metadata.generation, &data["status"]["conditions"][0]);
        json!({"metadata": {"resourceVersion": metadata.resource_version}, "status": status})
    });
    Some(CachedPolicy { document, patch })
}

fn status(document: &Tree, generation: Option<i64>, before: &Value) -> Value {
    let problems = Object::compile(document).err().unwrap_or_default();
    let (status, reason) =
        if problems.is_empty() { ("True", "Valid") } else { ("False", "Invalid") };
    let problems: Vec<_> = problems.iter().map(ToString::to_string).collect();
    let now = json!(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    let condition = json!({
        "type": "Valid",
        "status": status,
        "reason": reason,
        "message": problems.join("; ").chars().take(MAX_MESSAGE_LEN).collect::<String>(),
        "observedGeneration": generation,
        "lastTransitionTime": if before["status"] == status { &before["lastTransitionTime"] } else { &now },
    });
    json!({"observedGeneration": generation, "conditions": [condition]})
}

/// Returns how long this agent waits for another one to write a status. Short delays are
/// exponentially rare, so the first writer is almost alone however many agents there are, and no
/// leader election is needed.
fn delay(random: u64) -> Duration {
    let uniform = f64::from((random >> 32) as u32) / f64::from(u32::MAX);
    MAX_STATUS_DELAY.mul_f64((uniform * STEEPNESS.exp_m1()).ln_1p() / STEEPNESS)
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, DefaultHasher};

    use super::*;

    #[test]
    fn few_of_five_thousand_agents_write_before_they_see_the_first_write() {
        let (hasher, lag) =
            (BuildHasherDefault::<DefaultHasher>::new(), Duration::from_millis(200));
        let writers = |round: u32| {
            let delays: Vec<_> =
                (0..5000).map(|node| delay(hasher.hash_one((round, node)))).collect();
            let first = *delays.iter().min().unwrap();
            assert!(delays.iter().all(|delay| *delay <= MAX_STATUS_DELAY));
            delays.iter().filter(|delay| **delay < first + lag).count()
        };
        let total: usize = (0..100).map(writers).sum();
        assert!(total < 250, "{total} writes for 100 changes");
    }
}
