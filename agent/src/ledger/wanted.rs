//! From the claims on a cgroup to the value that is wanted of each file.

use std::collections::BTreeMap;

use cgwarden_model::{
    policy::{self, Basis, Floor, Manager, Rule, Subject, koordinator::Member},
    setting::{BySetting, Curve, File, Key, Settings, State, Status, Value, v1},
};

use super::{Frozen, Operators, Runtime, World};

pub type Wanted = BySetting<Want>;

/// The outcome of all claims on one setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Want {
    /// The highest claim that can be put in force.
    pub claim: Option<Claim>,
    /// A claim above that one, which cannot or is only audited.
    pub unmet: Option<Box<Unmet>>,
    /// Every manager's value, the highest first. `None` if it is audited or cannot be met.
    pub stack: Vec<(Manager, Option<Value>)>,
    /// A policy that has the winner's priority and another value, and only loses by its name.
    pub rival: Option<Manager>,
}

/// What is stored of one pod, and bears on its claims.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    pub operators: &'a Operators,
    pub frozen: &'a [Frozen],
    pub curve: Curve,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub manager: Manager,
    pub value: Value,
    /// Whether the guard is skipped.
    pub force: bool,
    /// How the value falls short of what was asked.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unmet {
    pub manager: Manager,
    pub value: Option<Value>,
    pub status: Status,
}

/// One manager's rule for one setting.
struct Bid {
    manager: Manager,
    rule: Rule,
    is_audited: bool,
    force: bool,
    /// Only a policy has one.
    priority: Option<i32>,
}

impl Bid {
    fn new(manager: Manager, rule: Rule, is_audited: bool) -> Self {
        Self { manager, rule, is_audited, force: false, priority: None }
    }
}

/// The bids on each setting, the highest first.
type Bids = BySetting<Vec<Bid>>;

impl Want {
    /// Offers must come from the highest down.
    fn offer(&mut self, manager: Manager, offer: Result<Claim, (Option<Value>, Status)>) {
        if self.stack.iter().all(|(known, _)| *known != manager) {
            self.stack
                .push((manager.clone(), offer.as_ref().ok().map(|claim| claim.value.clone())));
        }
        match offer {
            _ if self.claim.is_some() => {}
            Ok(claim) => self.claim = Some(claim),
            Err((value, status)) => {
                _ = self.unmet.get_or_insert_with(|| Box::new(Unmet { manager, value, status }))
            }
        }
    }
}

impl World {
    /// The claims on each of a container's settings, by v2 name.
    pub fn container_claims(
        &self,
        subject: &Subject<'_>,
        runtime: &Runtime,
        local: Local<'_>,
    ) -> Wanted {
        let name = subject.level.container_name().unwrap_or_default();
        let mut bids = self.own_bids(subject, local.operators);
        for (key, rule) in subject.annotations.rules(name) {
            let allowing =
                || self.selecting(subject).filter(|policy| policy.allows_annotation(key.file));
            let (rule, is_audited) = match allowing().map(|policy| self.audits(policy)).min() {
                Some(is_audited) => (rule, is_audited),
                None => (
                    Rule::Impossible(State::Refused.because("no policy allows this annotation")),
                    false,
                ),
            };
            bids.entry(key).or_default().push(Bid::new(Manager::Annotation, rule, is_audited));
        }
        let theirs =
            self.koordinator(subject).map(|pod| pod.container_rules(name, &runtime.claims));
        self.add_koordinator(&mut bids, theirs);
        for (key, manager, value) in local.frozen.iter().flat_map(|frozen| &frozen.claims) {
            bids.entry(key.clone()).or_default().push(Bid::new(
                manager.clone(),
                Rule::Fixed(value.clone()),
                self.audit,
            ));
        }
        self.decide(bids, subject, runtime, local)
    }

    /// The same for a pod's own cgroup, where `bounds` only bounds the policies.
    pub fn pod_claims(
        &self,
        subject: &Subject<'_>,
        bounds: &Runtime,
        members: &[Member<'_>],
        local: Local<'_>,
    ) -> Wanted {
        let mut bids = self.own_bids(subject, local.operators);
        for (manager, key, value) in local.operators.lifted() {
            bids.entry(key.clone())
                .or_default()
                .insert(0, Bid::new(manager, Rule::Fixed(value), self.audit));
        }
        self.add_koordinator(
            &mut bids,
            self.koordinator(subject).map(|pod| pod.pod_rules(members, &self.node)),
        );
        self.decide(bids, subject, bounds, local)
    }

    /// Those of operators and policies.
    fn own_bids(&self, subject: &Subject<'_>, operators: &Operators) -> Bids {
        let mut bids = Bids::new();
        for hold in operators.holds(subject.level.container_name()) {
            bids.entry(hold.key.clone()).or_default().push(Bid::new(
                hold.manager(),
                Rule::Fixed(hold.value.clone()),
                self.audit,
            ));
        }
        for policy in self.selecting(subject).rev() {
            for (key, rule) in policy.rules(subject, &self.node) {
                let bid = Bid {
                    manager: policy.manager(),
                    rule,
                    is_audited: self.audits(policy),
                    force: policy.forces(),
                    priority: Some(policy.priority),
                };
                bids.entry(key).or_default().push(bid);
            }
        }
        bids
    }

    fn add_koordinator(&self, bids: &mut Bids, rules: Option<BTreeMap<Key, Rule>>) {
        for (key, rule) in rules.into_iter().flatten() {
            bids.entry(key).or_default().push(Bid::new(Manager::Koordinator, rule, self.audit));
        }
    }

    fn decide(
        &self,
        mut bids: Bids,
        subject: &Subject<'_>,
        runtime: &Runtime,
        Local { frozen, curve, .. }: Local<'_>,
    ) -> Wanted {
        let is_pod = subject.level.container_name().is_none();
        if self.restores() {
            bids.clear();
        }
        let declared = subject.declared(subject.level.container_name().unwrap_or_default());
        let role = self.role(subject);
        let has_floor =
            subject.level.container_name().is_none_or(|name| name == policy::Member::CONTAINER)
                && (role.is_ok()
                    || self.awaits_apps && policy::Member::of(subject.labels).is_some());
        let floor = has_floor.then(|| Floor {
            role: role.as_ref().ok().copied(),
            runtime: &runtime.claims,
            curve,
            node: &self.node,
        });
        let refused: BySetting<_> = runtime
            .refusals
            .iter()
            .filter_map(|(name, why)| Some((File::unified(name).ok()?.into(), why)))
            .collect();
        for key in refused.keys().chain(runtime.claims.keys().filter(|_| !is_pod)) {
            bids.entry(key.clone()).or_default();
        }

        let (mut wanted, mut decided) =
            (Wanted::with_capacity(bids.len()), Settings::with_capacity(bids.len()));
        for (key, bids) in bids {
            let mut want = Want::default();
            let basis = Basis {
                runtime: &runtime.claims,
                decided: &decided,
                declared: &declared,
                role: &role,
                level: subject.level,
                node: &self.node,
            };
            let mut winning_priority = None;
            for Bid { manager, rule, is_audited, force, priority } in bids {
                let value = if self.links.kubernetes && runtime.doubts(&key) && rule.compounds() {
                    Err(State::Unresolved.because("the runtime's value may be this very rule's result, and the Pod spec has not settled that yet"))
                } else {
                    bounded(
                        &rule,
                        &key,
                        basis,
                        floor.filter(|_| manager != Manager::Koordinator),
                        frozen,
                    )
                };
                let offer = match value {
                    Ok((value, _)) if is_audited => {
                        Err((Some(value), State::Audit.because("it is only audited")))
                    }
                    Ok((value, note)) => Ok(Claim { manager: manager.clone(), value, force, note }),
                    Err(status) if is_audited => {
                        Err((None, State::Audit.because(format!("it would be {status}"))))
                    }
                    Err(status) => Err((None, status)),
                };
                match (&want.claim, &offer) {
                    (None, Ok(_)) => winning_priority = priority,
                    (Some(winner), Ok(loser))
                        if priority.is_some()
                            && priority == winning_priority
                            && winner.value != loser.value =>
                    {
                        _ = want.rival.get_or_insert(manager.clone())
                    }
                    _ => {}
                }
                want.offer(manager, offer);
            }
            if let Some(why) = refused.get(&key) {
                want.offer(Manager::Runtime, Err((None, State::Refused.because(*why))));
            }
            if let Some(value) = runtime.claims.get(&key).filter(|_| !is_pod) {
                let offer = match v1::to_v1(&key, value, &decided, &self.node) {
                    Ok(_) => Ok(Claim {
                        manager: Manager::Runtime,
                        value: value.clone(),
                        force: false,
                        note: None,
                    }),
                    Err(status) => Err((Some(value.clone()), status)),
                };
                want.offer(Manager::Runtime, offer);
            }
            decided.extend(want.claim.as_ref().map(|claim| (key.clone(), claim.value.clone())));
            // Without the same limit on reservations, a mapping succeeds and its use is a SIGBUS.
            if let File::HugetlbMax(size) = key.file {
                wanted.insert(File::HugetlbRsvdMax(size).into(), want.clone());
            }
            // A bid that cannot be met must not take that limit away.
            if want.claim.is_none()
                && let Some(mirrored) = wanted.remove(&key)
            {
                want.claim = mirrored.claim;
                want.stack.extend(mirrored.stack);
            }
            want.stack.shrink_to_fit();
            wanted.insert(key, want);
        }
        wanted
    }
}

/// A rule's value and its note, held against the floor and against what is immutable.
fn bounded(
    rule: &Rule,
    key: &Key,
    basis: Basis<'_>,
    floor: Option<Floor<'_>>,
    frozen: &[Frozen],
) -> Result<(Value, Option<String>), Status> {
    let (value, note) = rule.value(key, basis)?;
    let check = |asked| Frozen::check(frozen, key, asked, basis.runtime.get(key));
    if let Some((raised, why)) = floor.map_or(Ok(None), |floor| floor.raise(key, &value))? {
        check(&raised)?;
        return Ok((raised, Some(why)));
    }
    // A burst that was cut to a new quota is still the same claim.
    check(if let Rule::Fixed(asked) = rule { asked } else { &value })?;
    Ok((value, note))
}

#[cfg(test)]
impl World {
    pub fn claims(&self, subject: &Subject<'_>, runtime: &Runtime) -> Wanted {
        self.container_claims(
            subject,
            runtime,
            Local { operators: &Operators::default(), frozen: &[], curve: Curve::Linear },
        )
    }
}

#[cfg(test)]
mod koordinator_tests;
#[cfg(test)]
mod tests;
