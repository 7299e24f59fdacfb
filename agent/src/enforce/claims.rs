//! Operators' requests to claim and release settings.

use std::{sync::Arc, time::Duration};

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, PodUid, Target},
    policy::{Basis, Rule},
    setting::{File, Key, Settings, Value},
};
use cgwarden_proto::admin::Change;
use tokio::sync::oneshot;

use super::{
    Denial, Engine, Shared,
    core::{Alarm, Core},
    date, now,
};
use crate::ledger::{Container, Frozen, Hold, Operators, Owner, Wanted};

/// The most claims that one pod may have.
const MAX_CLAIMS: usize = 512;

pub struct ClaimRequest {
    pub target: Target,
    pub manager: Arc<str>,
    pub rules: Vec<(Key, Rule)>,
    pub release: Release,
    pub force: bool,
    pub ttl: Option<Duration>,
    pub with_pod: bool,
    pub reason: Option<String>,
    pub dry_run: bool,
}

/// Which of the manager's other claims end.
pub enum Release {
    Files(Vec<File>),
    Omitted,
}

impl Engine {
    /// All of it is done and stored, or none. Blocks until the result has been verified.
    pub fn claim(&self, request: &ClaimRequest) -> Result<Vec<Change>, Denial> {
        let mut core = self.0.lock();
        let (pod, ids) = core.find(&request.target)?;
        let (uid, id) = (pod.uid.clone(), ids[0].clone());
        let (operators, made, released) = self.0.try_claim(&core, &id, request)?;

        // On v1 a pod's limit has to grow before its container's can.
        let mut ids = vec![ManagedId::Pod(uid.clone()), id.clone()];
        ids.dedup();
        let previewed = |id: &ManagedId| {
            let wanted = core.world.in_files(core.ledger.claims(id, &core.world, &operators));
            self.0.preview(&core, id, &core.world, &wanted, |_| true)
        };
        let mut changes: Vec<_> = ids.iter().map(previewed).collect();
        if let Some(unmet) = changes.iter().flatten().find(|change| {
            change.manager.as_deref() == Some(&request.manager) && change.state == "unsupported"
        }) {
            return Err(Denial::Refused(format!(
                "{} is unsupported: {}",
                unmet.file,
                unmet.reason.clone().unwrap_or_default()
            )));
        }
        if request.dry_run {
            return Ok(changes.concat());
        }

        if let Some(end) = operators.next_expiry() {
            core.timers.set_by(Alarm::Expiry, end);
        }
        if let Some(pod) = core.ledger.edit_pod(&uid) {
            pod.operators = operators;
        }
        core.report_holds(&uid, &released, "released");
        core.report_holds(&uid, &made, "claimed");
        drop(core);
        self.0.write_down();

        let reason =
            request.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let cause = format!(
            "{} {}{reason}",
            request.manager,
            if made.is_empty() { "released it" } else { "asked for it" }
        );
        for (id, changes) in ids.iter().zip(&mut changes) {
            let verified = {
                let mut core = self.0.lock();
                core.resolve(id, &cause);
                core.wait_for(id)
            };
            wait([verified]);
            self.0.lock().update_states(id, changes);
        }
        Ok(changes.concat())
    }
}

/// Gives up after a while: a write can block in reclaim, and the work goes on anyway.
pub(super) fn wait(verifications: impl IntoIterator<Item = oneshot::Receiver<()>>) {
    let all = futures_util::future::join_all(verifications);
    let _ = tokio::runtime::Handle::current()
        .block_on(async { tokio::time::timeout(Duration::from_secs(10), all).await });
}

impl Shared {
    /// The pod's claims as they would be, and those made and released on the way.
    fn try_claim(
        &self,
        core: &Core,
        id: &ManagedId,
        request: &ClaimRequest,
    ) -> Result<(Operators, Vec<Hold>, Vec<Hold>), Denial> {
        let (pod, container) =
            core.ledger.family(id).ok_or_else(|| Denial::NotFound("it has ended".into()))?;
        let name = container.map(|container| container.name.as_str());
        let mut operators = pod.operators.clone();
        let mut made = core.holds_for(id, request)?;
        for hold in made.iter_mut().filter(|_| container.is_some()) {
            self.fit_in_pod(core, (pod, container), hold, request.with_pod, &mut operators)?;
        }

        let others = core.ledger.claims(id, &core.world, &Operators::default());
        let below = |key: &Key| core.owners_below(&others, key, container);
        operators
            .claim(made.clone(), request.force, below)
            .map_err(|conflicts| core.describe_conflicts(&conflicts))?;
        let released = operators.release(|hold| {
            let ends = match &request.release {
                Release::Files(files) => files.contains(&hold.key.file),
                Release::Omitted => made.iter().all(|new| new.key != hold.key),
            };
            ends && hold.manager == request.manager && hold.container.as_deref() == name
        });
        if let Release::Files(files) = &request.release
            && let Some(file) =
                files.iter().find(|file| released.iter().all(|hold| hold.key.file != **file))
        {
            let holder = operators.holds(name).find(|hold| hold.key.file == *file);
            let hint = holder
                .map(|hold| format!("; did you mean --manager {}?", hold.manager))
                .unwrap_or_default();
            return Err(Denial::Refused(format!(
                "{} has no claim on {file}{hint}",
                request.manager
            )));
        }
        if operators.count() > MAX_CLAIMS {
            return Err(Denial::Refused(format!("a pod may have {MAX_CLAIMS} claims")));
        }
        container
            .inspect(|container| operators.note_size(&container.name, &container.runtime.claims));
        Ok((operators, made, released))
    }
}

impl Core {
    /// Percentages are worked out now, because a resize ends the claim.
    fn holds_for(&self, id: &ManagedId, request: &ClaimRequest) -> Result<Vec<Hold>, Denial> {
        let Some((pod, container)) = self.ledger.family(id) else { return Ok(Vec::new()) };
        let name = container.map(|container| container.name.as_str());
        let in_force = self.ledger.claims(id, &self.world, &pod.operators).into_iter();
        let mut decided: Settings =
            in_force.filter_map(|(key, want)| Some((key, want.claim?.value))).collect();
        let (runtime, declared) = (
            container.map(|container| container.runtime.claims.clone()).unwrap_or_default(),
            pod.subject(name).declared(name.unwrap_or_default()),
        );
        let mut rules: Vec<_> = request.rules.iter().collect();
        rules.sort_by_key(|(key, _)| key);
        let hold = |(key, rule): &(Key, Rule)| {
            if name.is_none() && key.file.is_resized_by_kubelet() {
                return Err(Denial::Refused(format!(
                    "a pod's {key} belongs to kubelet; name a container, with --with-pod to lift the pod's too"
                )));
            }
            let basis = Basis {
                runtime: &runtime,
                decided: &decided,
                declared: &declared,
                role: &self.world.role(&pod.subject(name)),
                level: pod.subject(name).level,
                node: &self.world.node,
            };
            let value = rule.value(key, basis).and_then(|(value, _)| {
                let value = value.or(runtime.get(key).unwrap_or(&value)).or(&key.default_value());
                Frozen::check(
                    self.ledger.local(pod, container).frozen,
                    key,
                    &value,
                    runtime.get(key),
                )
                .map(|()| value)
            });
            let value = value.map_err(|status| Denial::Refused(format!("{key} is {status}")))?;
            decided.insert(key.clone(), value.clone());
            Ok(Hold {
                container: name.map(Into::into),
                key: key.clone(),
                value,
                manager: Arc::clone(&request.manager),
                since: now(),
                until: request.ttl.map(|ttl| now() + ttl),
                reason: request.reason.clone(),
                lift: None,
            })
        };
        rules.into_iter().map(hold).collect()
    }

    /// The values are put in the form that an operator's would have, so that equal ones are equal.
    fn owners_below(
        &self,
        claims: &Wanted,
        key: &Key,
        container: Option<&Container>,
    ) -> Vec<Owner> {
        let granule = key.file.granule(self.world.node.page_size).unwrap_or(1);
        let owner = |(manager, value): &(_, Option<Value>)| {
            let value = match value.as_ref()? {
                Value::Shares(shares) if self.world.node.is_v1(key.file) => {
                    Value::number((shares * 100 + 512) / 1024)
                }
                Value::Shares(shares) => Value::number(self.ledger.curve().weight(*shares)),
                Value::Limit(limit) => Value::Limit(limit.floor(granule)),
                other => other.or(&key.default_value()),
            };
            Some(Owner {
                since: self.since(manager, container).unwrap_or_else(now),
                manager: manager.clone(),
                value,
            })
        };
        claims.get(key).into_iter().flat_map(|want| &want.stack).filter_map(owner).collect()
    }

    fn describe_conflicts(&self, conflicts: &[(Key, Owner)]) -> Denial {
        let describe = |(key, Owner { manager, value, since }): &(Key, Owner)| {
            let value = key.file.readable(&key.print(value, self.ledger.curve()));
            format!("conflict with \"{manager}\" at {}: {} is {value}", date(*since), key.file)
        };
        let (count, each) =
            (conflicts.len(), conflicts.iter().map(describe).collect::<Vec<_>>().join("; "));
        let plural = if count == 1 { "" } else { "s" };
        Denial::Conflict(format!(
            "Apply failed with {count} conflict{plural}: {each}. Nothing was changed; --force-conflicts takes over"
        ))
    }

    /// Replaces what was foreseen with how it turned out.
    pub fn update_states(&self, id: &ManagedId, changes: &mut [Change]) {
        let Some(unit) = self.ledger.unit(id) else { return };
        for (key, track) in &unit.tracks {
            let is_line = |change: &Change| {
                key.line
                    .as_deref()
                    .is_none_or(|line| change.to.as_ref().is_some_and(|to| to.starts_with(line)))
            };
            for change in changes
                .iter_mut()
                .filter(|change| change.file == key.file.to_string() && is_line(change))
            {
                (change.state, change.reason) =
                    (track.status.state.name().into(), track.status.reason.clone());
            }
        }
    }

    pub fn report_holds(&mut self, uid: &PodUid, holds: &[Hold], action: &'static str) {
        for hold in holds {
            let Some(pod) = self.ledger.pod(uid) else { return };
            let mut name = pod.name_of(
                self.ledger
                    .containers_of(pod)
                    .rfind(|container| Some(&container.name) == hold.container.as_ref()),
            );
            name.container.clone_from(&hold.container);
            let detail = Detail::Operator {
                action,
                manager: Some(Arc::clone(&hold.manager)),
                file: Some(hold.key.file.to_string()),
                value: Some(hold.key.print(&hold.value, self.ledger.curve())),
                ttl: hold.until.map(|until| until.saturating_sub(hold.since).as_secs()),
                reason: hold.reason.clone(),
            };
            self.report(name, detail);
        }
    }

    pub fn follow_resize(&mut self, id: &ManagedId) {
        if let Some((pod, Some(container))) =
            self.ledger.family(id).filter(|(pod, _)| pod.operators.count() > 0)
        {
            self.end_resized(
                &pod.uid.clone(),
                &container.name.clone(),
                &container.runtime.claims.clone(),
            );
        }
    }

    /// A resize ends the operators' claims on that resource.
    pub fn end_resized(&mut self, uid: &PodUid, container: &str, runtime: &Settings) {
        let Some(pod) = self.ledger.pod_mut(uid) else { return };
        let before = pod.operators.clone();
        let ended = pod.operators.follow(container, runtime);
        if pod.operators != before {
            self.ledger.mark_unsaved(ManagedId::Pod(uid.clone()));
            self.report_holds(uid, &ended, "resized");
            self.resolve(&ManagedId::Pod(uid.clone()), "a resize ended the claim");
        }
    }
}
