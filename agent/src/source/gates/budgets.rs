//! Takes and gives back slots. In a cluster each budget is one object, and a write of it only
//! counts if no other node has written since it was read.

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
    engine::Engine,
    gate::{
        Lookup, Wait,
        budget::{Holder, Peer, objection},
    },
    source::kubernetes::gates::Cluster,
};

/// While holders fill a budget, its pods are only listed this often, to find those that have gone.
const RELIST: Duration = Duration::from_secs(30);
/// Writes that lose to another node's, before the rest is left to the next round.
const TRIES: usize = 3;

pub struct Budgets {
    engine: Engine,
    cluster: Option<Cluster>,
    /// Those in which this node has a slot or wants one.
    known: BTreeMap<ObjectKey, Known>,
    /// Whether the slots of an earlier agent on this node have been looked for.
    has_recovered: bool,
    have_moved: bool,
}

#[derive(Default)]
struct Known {
    /// `None` until it has been read, and after a write that may or may not have landed.
    holders: Option<Vec<Holder>>,
    listed: Option<(Instant, Vec<Peer>)>,
}

/// A pod that wants a slot, and the limits that it is held to.
struct Applicant {
    holder: Holder,
    limits: Vec<(String, Availability)>,
}

/// One budget's part in a round.
struct Errand<'a> {
    object: &'a ObjectKey,
    selector: Option<&'a LabelSelector>,
    applicants: Vec<Applicant>,
    changing: &'a BTreeSet<PodUid>,
}

/// By pod, the rule that objects and why.
type Refusals = BTreeMap<PodUid, (String, String)>;

impl Budgets {
    pub fn new(engine: Engine, cluster: Option<Cluster>) -> Self {
        Self {
            engine,
            has_recovered: cluster.is_none(),
            cluster,
            known: BTreeMap::new(),
            have_moved: false,
        }
    }

    /// Whether any slot has changed hands since the last call.
    pub fn have_moved(&mut self) -> bool {
        std::mem::take(&mut self.have_moved)
    }

    fn node(&self) -> &str {
        self.cluster.as_ref().map_or("", |cluster| &cluster.node)
    }

    /// Makes each case wait that lacks a slot. Budgets go by name, so no two pods wait for each other.
    pub async fn settle(
        &mut self,
        objects: &BTreeMap<ObjectKey, Lookup>,
        cases: &mut [Case<'_>],
        changing: &BTreeSet<PodUid>,
    ) -> Result<(), String> {
        let mut result = self.recover().await;
        let all: BTreeSet<_> = self.known.keys().chain(objects.keys()).cloned().collect();
        for object @ (namespace, name) in &all {
            let apply = |(check, demands): &Case<'_>| {
                let limits = demands
                    .as_ref()
                    .ok()?
                    .budgets
                    .get(name)
                    .filter(|_| check.namespace == *namespace)?
                    .clone();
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
            let errand = Errand {
                object,
                selector,
                applicants: cases.iter().filter_map(apply).collect(),
                changing,
            };
            if errand.applicants.is_empty() && !self.known.contains_key(object) {
                continue;
            }
            let mut known = self.known.remove(object).unwrap_or_default();
            let outcome = self.attend(&errand, &mut known).await;
            let has_slot = known
                .holders
                .as_ref()
                .is_none_or(|holders| holders.iter().any(|holder| holder.node == self.node()));
            self.known.extend(
                (has_slot || !errand.applicants.is_empty()).then(|| (object.clone(), known)),
            );
            for case in cases.iter_mut().filter(|case| apply_to(case, object)) {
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
            if errand.applicants.is_empty() {
                result = result.and(outcome.map(drop));
            }
        }
        result
    }

    async fn recover(&mut self) -> Result<(), String> {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !self.has_recovered) {
            for object in cluster.held().await? {
                self.known.entry(object).or_default();
            }
            self.has_recovered = true;
        }
        Ok(())
    }

    async fn attend(&mut self, errand: &Errand<'_>, known: &mut Known) -> Result<Refusals, String> {
        let ((namespace, name), node) = (errand.object, self.node().to_owned());
        let is_done = |holders: &[Holder]| {
            errand.seekers(holders).next().is_none()
                && holders.iter().all(|holder| errand.keeps(holder, &node))
        };
        if known.holders.as_deref().is_some_and(is_done) {
            return Ok(Refusals::new());
        }
        let Some(cluster) = &self.cluster else {
            let peers = errand
                .selector
                .map(|selector| {
                    crate::engine::rollouts::local_peers(&self.engine, namespace, selector)
                })
                .unwrap_or_default();
            let mut holders = known.holders.take().unwrap_or_default();
            // After a restart, only the pods themselves say who had a slot.
            let changing = peers.iter().filter(|peer| errand.changing.contains(&peer.uid));
            holders.extend(changing.map(|peer| Holder {
                pod: peer.name.clone(),
                uid: peer.uid.clone(),
                node: node.clone(),
            }));
            holders.sort_by(|a, b| a.uid.cmp(&b.uid));
            holders.dedup();
            holders.retain(|holder| errand.keeps(holder, &node));
            let refusals = errand.grant(&peers, &mut holders);
            known.holders = Some(holders);
            return Ok(refusals);
        };
        for _ in 0..TRIES {
            let read = cluster.budget(namespace, name).await?;
            self.have_moved |= known.holders.take().is_some_and(|old| old != read.holders);
            let mut holders: Vec<_> =
                read.holders.iter().filter(|holder| errand.keeps(holder, &node)).cloned().collect();
            let refusals = match (errand.selector, known.still_full(errand, &holders)) {
                (Some(selector), None) => {
                    let peers = cluster.peers(namespace, selector).await?;
                    // This is what frees the slot of a node that died: its pod is evicted or deleted.
                    holders.retain(|holder| {
                        holder.node == node || peers.iter().any(|peer| peer.uid == holder.uid)
                    });
                    errand.grant(&known.listed.insert((Instant::now(), peers)).1, &mut holders)
                }
                (_, refusals) => refusals.unwrap_or_default(),
            };
            if holders == read.holders || cluster.replace(namespace, name, &read, &holders).await? {
                known.holders = Some(holders);
                return Ok(refusals);
            }
        }
        Err("other nodes took the slots first".into())
    }
}

fn apply_to((check, demands): &Case<'_>, (namespace, name): &ObjectKey) -> bool {
    check.namespace == *namespace
        && demands.as_ref().is_ok_and(|demands| demands.budgets.contains_key(name))
}

impl Known {
    /// The refusals, if the holders alone explain them and so no new list of pods is needed.
    fn still_full(&self, errand: &Errand<'_>, holders: &[Holder]) -> Option<Refusals> {
        let listed = self
            .listed
            .as_ref()
            .filter(|(time, _)| time.elapsed() < RELIST)
            .map_or(&[][..], |(_, peers)| peers);
        let at_best: Vec<_> =
            listed.iter().map(|peer| Peer { is_ready: true, ..peer.clone() }).collect();
        let mut granted = holders.to_vec();
        let refusals = errand.grant(&at_best, &mut granted);
        (granted == holders).then_some(refusals)
    }
}

impl Errand<'_> {
    fn keeps(&self, holder: &Holder, node: &str) -> bool {
        holder.node != node
            || self.changing.contains(&holder.uid)
            || self.applicants.iter().any(|applicant| applicant.holder.uid == holder.uid)
    }

    fn seekers<'a>(&'a self, holders: &'a [Holder]) -> impl Iterator<Item = &'a Applicant> {
        self.applicants.iter().filter(|applicant| !holders.contains(&applicant.holder))
    }

    fn grant(&self, peers: &[Peer], holders: &mut Vec<Holder>) -> Refusals {
        let mut refusals = Refusals::new();
        for Applicant { holder, limits } in &self.applicants {
            match limits.iter().find_map(|(rule, limits)| {
                Some((rule.clone(), objection(*limits, peers, holders, &holder.uid)?))
            }) {
                Some(refusal) => drop(refusals.insert(holder.uid.clone(), refusal)),
                None if holders.contains(holder) => {}
                None => holders.push(holder.clone()),
            }
        }
        refusals
    }
}
