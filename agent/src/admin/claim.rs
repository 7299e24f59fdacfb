//! `cgwarden set`, `unset` and `apply`, which make and release operators' claims.

use std::{sync::Arc, time::Duration};

use cgwarden_model::{
    identity::{Level, ManagedId, PodUid, Target},
    policy::{Basis, Manager, Rule},
    setting::{Curve, File, Key, Settings, Value},
};
use cgwarden_proto::admin::Change;

use super::{
    error::AdminError,
    pod_limit,
    preview::{self, ComingValues, Preview},
    target, view, wait,
};
use crate::{
    claims::{self, DryRun, Inputs},
    clock::{Clock, Time},
    engine::{
        Engine,
        state::{State, TimerKey},
    },
    ledger::{DesiredSettings, Immutable, InPod, Managed, OperatorClaim, OperatorClaims, Owner},
};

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

/// Which of the manager's other claims on the target end.
pub enum Release {
    Files(Vec<File>),
    /// Every claim that the request does not repeat.
    Omitted,
}

/// A request that has been worked out on a snapshot, and has not been applied yet.
struct Draft {
    uid: PodUid,
    /// The pod's claims and the generations of `ids` in the snapshot.
    based_on: (OperatorClaims, Vec<u64>),
    operators: OperatorClaims,
    made: Vec<OperatorClaim>,
    released: Vec<OperatorClaim>,
    /// The target's ancestors from the top down, and then the target.
    ids: Vec<ManagedId>,
}

/// Applies and stores all of a request, or none of it. Blocks until the result has been reconciled.
pub fn claim(engine: &Engine, request: &ClaimRequest) -> Result<Vec<Change>, AdminError> {
    let (draft, mut changes) = loop {
        let pod_files = read_pod_limits(engine, request)?;
        let (draft, previews) =
            engine.read(|state| draft(state, request, &pod_files, engine.clock()))?;
        let mut above = ComingValues::default();
        let changes: Vec<_> =
            previews.iter().map(|preview| preview.changes(engine.tree(), &mut above)).collect();
        refuse_unsupported(&changes, &request.manager)?;
        if request.dry_run {
            return Ok(changes.concat());
        }
        if engine.update(|state, _| apply(state, &draft)) {
            break (draft, changes);
        }
    };
    let stored = wait::for_store(engine);

    let reason = request.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let verb = if draft.made.is_empty() { "released it" } else { "asked for it" };
    let cause = format!("{} {verb}{reason}", request.manager);
    engine.update(|state, now| state.resolver(now).resolve_each(&draft.ids, &cause));
    for (id, changes) in draft.ids.iter().zip(&mut changes) {
        let reconcile = engine.update(|state, _| state.schedule.wait_for(id));
        wait::for_reconciles([reconcile]);
        engine.read(|state| preview::update_states(state, id, changes));
    }
    stored.map(|()| changes.concat())
}

/// Reads the limits of the target's pod for the settings that the request claims.
fn read_pod_limits(engine: &Engine, request: &ClaimRequest) -> Result<Settings, AdminError> {
    let (path, node) = engine.read(|state| {
        let pod = target::find(&state.ledger, &request.target).map(|found| found.pod);
        pod.map(|pod| (pod.path.clone(), Arc::clone(state.context.node())))
    })?;
    let keys = request.rules.iter().flat_map(|(key, _)| pod_limit::files_of_limit(key, &node));
    Ok(path.map(|path| engine.tree().values(path.as_str(), keys)).unwrap_or_default())
}

fn refuse_unsupported(changes: &[Vec<Change>], manager: &str) -> Result<(), AdminError> {
    let is_unsupported = |change: &&Change| {
        change.manager.as_deref() == Some(manager) && change.state == "unsupported"
    };
    match changes.iter().flatten().find(is_unsupported) {
        Some(change) => {
            Err(AdminError::Refused(format!("{} is unsupported: {}", change.file, change.reason())))
        }
        None => Ok(()),
    }
}

fn generations(state: &State, ids: &[ManagedId]) -> Vec<u64> {
    ids.iter().filter_map(|id| Some(state.ledger.cgroup(id)?.generation())).collect()
}

/// Puts the draft's claims in the ledger. Returns false if its snapshot is out of date.
fn apply(state: &mut State, draft: &Draft) -> bool {
    let Draft { uid, based_on: (old_operators, old_generations), operators, made, released, ids } =
        draft;
    let is_current = generations(state, ids) == *old_generations
        && state.ledger.pod(uid).is_some_and(|pod| pod.operators == *old_operators);
    if is_current && let Some(pod) = state.ledger.edit_pod(uid) {
        pod.operators = operators.clone();
        if let Some(end) = operators.next_expiry() {
            state.schedule.set_timer_by(TimerKey::OperatorExpiry, end);
        }
        state.journal.report_claims(&state.ledger, uid, released, "released");
        state.journal.report_claims(&state.ledger, uid, made, "claimed");
    }
    is_current
}

/// Works out the pod's claims as they would be after the request, with a preview of each cgroup.
fn draft(
    state: &State,
    request: &ClaimRequest,
    pod_files: &Settings,
    clock: &Clock,
) -> Result<(Draft, Vec<Preview>), AdminError> {
    let (State { ledger, context, .. }, now) = (state, clock.now());
    let in_pod = target::find(ledger, &request.target)?;
    let (pod, managed) = (in_pod.pod, in_pod.managed());
    let (mut operators, mut made) =
        (pod.operators.clone(), new_claims(state, in_pod, request, now)?);
    if let Managed::Container(pod, container) = managed {
        for claim in &mut made {
            pod_limit::fit_in_pod(
                claim,
                request.with_pod,
                &mut operators,
                (pod, container),
                pod_files,
                context.node(),
            )?;
        }
    }
    let others =
        DryRun::new(context, Some(&OperatorClaims::default()), now).desired(ledger, managed);
    operators
        .add(made.clone(), request.force, |key| owners_below(state, managed, &others, key, now))
        .map_err(|conflicts| describe_conflicts(&conflicts, ledger.curve(), clock))?;
    let released = release(&mut operators, in_pod.level(), &made, request)?;
    if operators.count() > MAX_CLAIMS {
        return Err(AdminError::Refused(format!("a pod may have {MAX_CLAIMS} claims")));
    }
    if let Managed::Container(_, container) = managed {
        operators.note_size(&container.name, &container.runtime.requested);
    }
    let mut ids: Vec<_> =
        [managed].into_iter().chain(ledger.ancestors(managed)).map(Managed::id).collect();
    let mut dry_run = DryRun::new(context, Some(&operators), now);
    dry_run.pod_files = pod_files.clone();
    let mut previews: Vec<_> =
        ids.iter().filter_map(|id| Preview::new(state, id, &mut dry_run, |_, _| true)).collect();
    ids.reverse();
    previews.reverse();
    let based_on = (pod.operators.clone(), generations(state, &ids));
    Ok((Draft { uid: pod.uid.clone(), based_on, operators, made, released, ids }, previews))
}

/// Ends the manager's claims that the request releases, and returns them.
fn release(
    operators: &mut OperatorClaims,
    level: Level<&str>,
    made: &[OperatorClaim],
    ClaimRequest { manager, release, .. }: &ClaimRequest,
) -> Result<Vec<OperatorClaim>, AdminError> {
    let released = operators.release(|claim| {
        let ends = match release {
            Release::Files(files) => files.contains(&claim.key.file),
            Release::Omitted => made.iter().all(|new| new.key != claim.key),
        };
        ends && claim.manager == *manager && claim.level.as_deref() == level
    });
    if let Release::Files(files) = release
        && let Some(file) =
            files.iter().find(|file| released.iter().all(|claim| claim.key.file != **file))
    {
        let other = operators.on(level).find(|claim| claim.key.file == *file);
        let hint = other.map(|other| format!("; did you mean --manager {}?", other.manager));
        return Err(AdminError::Refused(format!(
            "{manager} has no claim on {file}{}",
            hint.unwrap_or_default()
        )));
    }
    Ok(released)
}

/// Turns the request's rules into fixed values. A percentage is worked out now, because a resize
/// ends the claim.
fn new_claims(
    State { ledger, context, .. }: &State,
    in_pod: InPod<'_>,
    request: &ClaimRequest,
    now: Time,
) -> Result<Vec<OperatorClaim>, AdminError> {
    let (pod, level) = (in_pod.pod, in_pod.level());
    let (requested, immutable) = match in_pod.container {
        None => (Settings::new(), &[][..]),
        Some(container) => (container.runtime.requested.clone(), &container.immutable[..]),
    };
    let in_force = claims::rank(&Inputs::new(ledger, context, in_pod, now).without_boost())
        .desired
        .into_iter();
    let mut decided: Settings =
        in_force.filter_map(|(key, desired)| Some((key, desired.winner?.value))).collect();
    let subject = pod.subject(level);
    let (declared, role) =
        (subject.declared(level.container_name().unwrap_or_default()), context.role(&subject));
    let mut rules: Vec<_> = request.rules.iter().collect();
    rules.sort_by_key(|(key, _)| Rule::evaluation_order(key));
    let claim = |(key, rule): &(Key, Rule)| {
        if level == Level::Pod && key.file.is_resized_by_kubelet() {
            return Err(AdminError::Refused(format!(
                "a pod's {key} belongs to kubelet; name a container, with --with-pod to lift the pod's too"
            )));
        }
        let basis = Basis {
            runtime: &requested,
            decided: &decided,
            declared: &declared,
            role: &role,
            level,
            node: context.node(),
        };
        let value = rule.value(key, basis).and_then(|(value, _)| {
            let value = value.or(requested.get(key).unwrap_or(&value)).or(&key.default_value());
            Immutable::check(immutable, key, &value, requested.get(key)).map(|()| value)
        });
        let value = value.map_err(|status| AdminError::Refused(format!("{key} is {status}")))?;
        decided.insert(key.clone(), value.clone());
        Ok(OperatorClaim {
            level: level.into_owned(),
            key: key.clone(),
            value,
            manager: Arc::clone(&request.manager),
            since: now,
            until: request.ttl.map(|ttl| now + ttl),
            reason: request.reason.clone(),
            pod_raise: None,
        })
    };
    rules.into_iter().map(claim).collect()
}

/// Returns the other managers' claims on a setting. Their values are put in the form that an
/// operator's would have, so that values with the same meaning compare equal.
fn owners_below(
    state: &State,
    managed: Managed<'_>,
    others: &DesiredSettings,
    key: &Key,
    now: Time,
) -> Vec<Owner> {
    let node = state.context.node();
    let granule = key.file.granule(node.page_size).unwrap_or(1);
    let owner = |(manager, value): &(_, Option<Value>)| {
        let value = match value.as_ref()? {
            Value::Shares(shares) if node.is_v1(key.file) => {
                Value::number((shares * 100 + 512) / 1024)
            }
            Value::Shares(shares) => Value::number(state.ledger.curve().weight(*shares)),
            Value::Limit(limit) => Value::Limit(limit.floor(granule)),
            other => other.or(&key.default_value()),
        };
        let since = view::changed_at(state, manager, managed).unwrap_or(now);
        Some(Owner { since, manager: manager.clone(), value })
    };
    // The agent's own claims give way to an operator without a conflict.
    let stack = others.get(key).into_iter().flat_map(|desired| &desired.stack);
    stack
        .filter(|(by, _)| !matches!(by, Manager::Derived | Manager::Boost))
        .filter_map(owner)
        .collect()
}

fn describe_conflicts(conflicts: &[(Key, Owner)], curve: Curve, clock: &Clock) -> AdminError {
    let describe = |(key, Owner { manager, value, since }): &(Key, Owner)| {
        let value = key.file.readable(&key.print(value, curve));
        format!("conflict with \"{manager}\" at {}: {} is {value}", clock.date(*since), key.file)
    };
    let (count, each) =
        (conflicts.len(), conflicts.iter().map(describe).collect::<Vec<_>>().join("; "));
    let plural = if count == 1 { "" } else { "s" };
    AdminError::Conflict(format!(
        "Apply failed with {count} conflict{plural}: {each}. Nothing was changed; --force-conflicts takes over"
    ))
}
