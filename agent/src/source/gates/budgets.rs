//! Acquires and releases the slots of rollout budgets. In a cluster each budget is one object, and
//! a write to it only succeeds if no other node has written it since it was read.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cgwarden_model::{
    identity::PodUid,
    policy::{LabelSelector, transition::Availability},
};
use tokio::time::Instant;

use super::case::{Case, ObjectKey};
use crate::{
    engine::{Engine, rollouts},
    gate::{
        Lookup, Wait,
        budget::{Holder, Peer, refusal_reason},
    },
    source::kubernetes::gates::Cluster,
};

/// While all the slots of a budget are taken, its pods are listed only this often, to find holders
/// that no longer exist.
const RELIST_INTERVAL: Duration = Duration::from_secs(30);
/// How often a write that conflicts with another node's is attempted before it is left to the next
/// round.
const MAX_WRITE_ATTEMPTS: usize = 3;

pub struct Budgets {
    engine: Engine,
    cluster: Option<Cluster>,
    /// The budgets in which this node has a slot or is waiting for one.
    cache: BTreeMap<ObjectKey, CachedBudget>,
    /// Whether the agent has looked for the slots that an earlier agent on this node acquired.
    has_recovered: bool,
    holders_changed: bool,
}

#[derive(Default)]
struct CachedBudget {
    /// The pods that have a slot. It is `None` until the budget has been read, and after a write
    /// whose result is unknown.
    holders: Option<Vec<Holder>>,
    listed: Option<(Instant, Vec<Peer>)>,
}

/// A pod that needs a slot, and the limits that apply to it, by rule name.
struct Applicant {
    holder: Holder,
    limits: Vec<(String, Availability)>,
}

/// What one round needs from one budget.
struct BudgetRequest<'a> {
    object: &'a ObjectKey,
    selector: Option<&'a LabelSelector>,
    applicants: Vec<Applicant>,
    changing: &'a BTreeSet<PodUid>,
}

/// For each pod that gets no slot, the name of the rule that refuses it and the reason.
type Refusals = BTreeMap<PodUid, (String, String)>;

impl Budgets {
    pub fn new(engine: Engine, cluster: Option<Cluster>) -> Self {
        Self {
            engine,
            has_recovered: cluster.is_none(),
            cluster,
            cache: BTreeMap::new(),
            holders_changed: false,
        }
    }

    /// Returns whether the holders of any budget have changed since the last call.
    pub fn take_holders_changed(&mut self) -> bool {
        std::mem::take(&mut self.holders_changed)
    }

    fn node(&self) -> &str {
        self.cluster.as_ref().map_or("", |cluster| &cluster.node)
    }

    /// Acquires and releases slots, and marks each case that gets no slot as waiting. Budgets are
    /// visited in the order of their names, so two pods never wait for each other.
    pub async fn assign_slots(
        &mut self,
        objects: &BTreeMap<ObjectKey, Lookup>,
        cases: &mut [Case<'_>],
        changing: &BTreeSet<PodUid>,
    ) -> Result<(), String> {
        let mut result = self.recover().await;
        let all: BTreeSet<_> = self.cache.keys().chain(objects.keys()).cloned().collect();
        for object @ (namespace, name) in &all {
            let to_applicant = |(check, demands): &Case<'_>| {
                if check.namespace != *namespace {
                    return None;
                }
                let limits = demands.as_ref().ok()?.budgets.get(name)?.clone();
                Some(Applicant {
                    holder: Holder {
                        pod: check.pod.clone(),
                        uid: check.uid.clone(),
                        node: self.node().into(),
                    },
                    limits,
                })
            };
            let selector = objects
                .get(object)
                .and_then(|found| Some(&found.as_ref().ok()?.as_ref()?.selector));
            let request = BudgetRequest {
                object,
                selector,
                applicants: cases.iter().filter_map(to_applicant).collect(),
                changing,
            };
            if request.applicants.is_empty() && !self.cache.contains_key(object) {
                continue;
            }
            let mut cached = self.cache.remove(object).unwrap_or_default();
            let outcome = self.update_budget(&request, &mut cached).await;
            let has_slot = cached
                .holders
                .as_ref()
                .is_none_or(|holders| holders.iter().any(|holder| holder.node == self.node()));
            if has_slot || !request.applicants.is_empty() {
                self.cache.insert(object.clone(), cached);
            }
            for case in cases.iter_mut().filter(|case| needs_slot(case, object)) {
                let scope = if self.cluster.is_some() {
                    ""
                } else {
                    " (only this node's pods are counted, since there is no API server)"
                };
                match outcome.as_ref().map(|refusals| refusals.get(&case.0.uid)) {
                    Ok(None) => {}
                    Ok(Some((rule, why))) => {
                        case.1 = Err(Wait::new(name, Some(rule), format!("{why}{scope}")))
                    }
                    Err(why) => case.1 = Err(Wait::new(name, None, why)),
                }
            }
            if request.applicants.is_empty() {
                result = result.and(outcome.map(drop));
            }
        }
        result
    }

    async fn recover(&mut self) -> Result<(), String> {
        if !self.has_recovered
            && let Some(cluster) = &self.cluster
        {
            for object in cluster.budgets_with_own_slots().await? {
                self.cache.entry(object).or_default();
            }
            self.has_recovered = true;
        }
        Ok(())
    }

    async fn update_budget(
        &mut self,
        request: &BudgetRequest<'_>,
        cached: &mut CachedBudget,
    ) -> Result<Refusals, String> {
        let ((namespace, name), node) = (request.object, self.node().to_owned());
        let is_done = |holders: &[Holder]| {
            request.without_slot(holders).next().is_none()
                && holders.iter().all(|holder| request.keeps_slot(holder, &node))
        };
        if cached.holders.as_deref().is_some_and(is_done) {
            return Ok(Refusals::new());
        }
        let Some(cluster) = &self.cluster else {
            let peers = request
                .selector
                .map(|selector| rollouts::local_peers(&self.engine, namespace, selector))
                .unwrap_or_default();
            let mut holders = cached.holders.take().unwrap_or_default();
            // After a restart the holders are lost, so every pod that is changing counts as one.
            let changing = peers.iter().filter(|peer| request.changing.contains(&peer.uid));
            holders.extend(changing.map(|peer| Holder {
                pod: peer.name.clone(),
                uid: peer.uid.clone(),
                node: node.clone(),
            }));
            holders.sort_by(|a, b| a.uid.cmp(&b.uid));
            holders.dedup();
            holders.retain(|holder| request.keeps_slot(holder, &node));
            let refusals = request.grant(&peers, &mut holders);
            cached.holders = Some(holders);
            return Ok(refusals);
        };
        for _ in 0..MAX_WRITE_ATTEMPTS {
            let read = cluster.budget(namespace, name).await?;
            self.holders_changed |= cached.holders.take().is_some_and(|old| old != read.holders);
            let mut holders: Vec<_> = read
                .holders
                .iter()
                .filter(|holder| request.keeps_slot(holder, &node))
                .cloned()
                .collect();
            let refusals = match (request.selector, cached.refusals_from_cache(request, &holders)) {
                (Some(selector), None) => {
                    let peers = cluster.peers(namespace, selector).await?;
                    // Drop other nodes' holders whose pods are gone. This frees the slot of a node
                    // that has died, once its pod is evicted or deleted.
                    holders.retain(|holder| {
                        holder.node == node || peers.iter().any(|peer| peer.uid == holder.uid)
                    });
                    request.grant(&cached.listed.insert((Instant::now(), peers)).1, &mut holders)
                }
                (_, refusals) => refusals.unwrap_or_default(),
            };
            if holders == read.holders || cluster.replace(namespace, name, &read, &holders).await? {
                cached.holders = Some(holders);
                return Ok(refusals);
            }
        }
        Err("other nodes took the slots first".into())
    }
}

fn needs_slot((check, demands): &Case<'_>, (namespace, name): &ObjectKey) -> bool {
    check.namespace == *namespace
        && demands.as_ref().is_ok_and(|demands| demands.budgets.contains_key(name))
}

impl CachedBudget {
    /// Returns the refusals if the current holders alone explain them. In that case the pods do not
    /// have to be listed again.
    fn refusals_from_cache(
        &self,
        request: &BudgetRequest<'_>,
        holders: &[Holder],
    ) -> Option<Refusals> {
        let listed = self
            .listed
            .as_ref()
            .filter(|(time, _)| time.elapsed() < RELIST_INTERVAL)
            .map_or(&[][..], |(_, peers)| peers);
        let all_ready: Vec<_> =
            listed.iter().map(|peer| Peer { is_ready: true, ..peer.clone() }).collect();
        let mut granted = holders.to_vec();
        let refusals = request.grant(&all_ready, &mut granted);
        (granted == holders).then_some(refusals)
    }
}

impl BudgetRequest<'_> {
    fn keeps_slot(&self, holder: &Holder, node: &str) -> bool {
        holder.node != node
            || self.changing.contains(&holder.uid)
            || self.applicants.iter().any(|applicant| applicant.holder.uid == holder.uid)
    }

    fn without_slot<'a>(&'a self, holders: &'a [Holder]) -> impl Iterator<Item = &'a Applicant> {
        self.applicants.iter().filter(|applicant| !holders.contains(&applicant.holder))
    }

    fn grant(&self, peers: &[Peer], holders: &mut Vec<Holder>) -> Refusals {
        let mut refusals = Refusals::new();
        for Applicant { holder, limits } in &self.applicants {
            match limits.iter().find_map(|(rule, limits)| {
                Some((rule.clone(), refusal_reason(*limits, peers, holders, &holder.uid)?))
            }) {
                Some(refusal) => drop(refusals.insert(holder.uid.clone(), refusal)),
                None if holders.contains(holder) => {}
                None => holders.push(holder.clone()),
            }
        }
        refusals
    }
}
