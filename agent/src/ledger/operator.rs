//! Operators' claims on one pod, by the rules of Kubernetes's server-side apply.
//!
//! The one difference is that a claim which is forced out is kept beneath the new one, and so
//! comes back when that ends.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    identity::Level,
    policy::Manager,
    setting::{Bandwidth, Controller, DEFAULT_PERIOD, File, Key, Limit, Settings, Value},
};

use crate::clock::Time;

/// The claims that operators have made on one pod and its containers. They go by a container's
/// name, so they outlast its restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OperatorClaims {
    /// The claims in rising order of rank.
    pub claims: Vec<OperatorClaim>,
    /// The requested size of each container that has claims. A change of it is a resize.
    pub sizes: BTreeMap<String, Size>,
    /// The pod's own limits before any claim raised them.
    pub pod_limits: Settings,
}

/// One manager's claim on one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperatorClaim {
    pub level: Level,
    pub key: Key,
    pub value: Value,
    pub manager: Arc<str>,
    pub since: Time,
    pub until: Option<Time>,
    pub reason: Option<String>,
    /// How much this claim raises the pod's limit. CPU time is counted for the default period.
    pub pod_raise: Option<Limit>,
}

/// The CPU weight and the limits that the runtime requested for a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size {
    pub cpu: (Option<Value>, Limit),
    pub memory: Limit,
}

/// A manager whose claim on a setting has this value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub manager: Manager,
    pub value: Value,
    pub since: Time,
}

/// Returns a value as an amount that can be added up.
pub fn amount_of(value: Option<&Value>) -> Limit {
    let quota = value.and_then(Value::bandwidth).map(|given| given.quota_per(DEFAULT_PERIOD));
    quota.or(value.and_then(Value::limit)).unwrap_or(Limit::Max)
}

/// Returns an amount from [`amount_of`] as a value of the same form and period as `like`.
pub fn value_of(amount: Limit, like: &Value) -> Value {
    match like.bandwidth() {
        Some(Bandwidth { period, .. }) => {
            let quota = amount.scale(period.unwrap_or(DEFAULT_PERIOD), DEFAULT_PERIOD);
            Value::Bandwidth(Bandwidth { quota: Some(quota), period })
        }
        None => Value::Limit(amount),
    }
}

impl Size {
    pub fn of(runtime: &Settings) -> Self {
        let get = |file: File| runtime.get(&file.into());
        Self {
            cpu: (get(File::CpuWeight).cloned(), amount_of(get(File::CpuMax))),
            memory: amount_of(get(File::MemoryMax)),
        }
    }
}

impl OperatorClaim {
    fn is_on(&self, level: Level<&str>, key: &Key) -> bool {
        self.level.as_deref() == level && self.key == *key
    }

    pub fn manager(&self) -> Manager {
        Manager::Operator(Arc::clone(&self.manager))
    }
}

impl OperatorClaims {
    /// Returns the claims on one cgroup, the highest first.
    pub fn on<'a>(&'a self, level: Level<&'a str>) -> impl Iterator<Item = &'a OperatorClaim> {
        self.claims.iter().rev().filter(move |claim| claim.level.as_deref() == level)
    }

    /// Returns the managers who claim the value that is in force. `below` holds the claims of
    /// lower-ranked sources, the highest first.
    pub fn owners(&self, level: Level<&str>, key: &Key, below: Vec<Owner>) -> Vec<Owner> {
        let held = self.on(level).filter(|claim| claim.key == *key);
        let held = held.map(|claim| Owner {
            manager: claim.manager(),
            value: claim.value.clone(),
            since: claim.since,
        });
        let mut owners: Vec<_> = held.chain(below).collect();
        let in_force = owners.first().map(|owner| owner.value.clone());
        owners.retain(|owner| Some(&owner.value) == in_force.as_ref());
        owners
    }

    /// Adds all of these claims. If one would change another manager's value and `force` is not
    /// set, it adds none and returns the conflicts.
    pub fn add(
        &mut self,
        claims: Vec<OperatorClaim>,
        force: bool,
        below: impl Fn(&Key) -> Vec<Owner>,
    ) -> Result<(), Vec<(Key, Owner)>> {
        let conflicts = claims.iter().flat_map(|claim| {
            let owners =
                self.owners(claim.level.as_deref(), &claim.key, below(&claim.key)).into_iter();
            let others = owners
                .filter(|owner| owner.manager != claim.manager() && owner.value != claim.value);
            others.map(|owner| (claim.key.clone(), owner))
        });
        let conflicts: Vec<_> = conflicts.collect();
        if !force && !conflicts.is_empty() {
            return Err(conflicts);
        }
        for claim in claims {
            self.claims.retain(|old| {
                old.manager != claim.manager || !old.is_on(claim.level.as_deref(), &claim.key)
            });
            self.claims.push(claim);
        }
        Ok(())
    }

    /// Ends some claims, and returns them.
    pub fn release(&mut self, which: impl Fn(&OperatorClaim) -> bool) -> Vec<OperatorClaim> {
        let released = self.claims.extract_if(.., |claim| which(claim)).collect();
        self.sizes.retain(|name, _| {
            self.claims.iter().any(|claim| claim.level.as_deref() == Level::Container(name))
        });
        released
    }

    pub fn expire(&mut self, now: Time) -> Vec<OperatorClaim> {
        self.release(|claim| claim.until.is_some_and(|until| until <= now))
    }

    pub fn count(&self) -> usize {
        self.claims.len()
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.claims.iter().filter_map(|claim| claim.until).min()
    }

    /// Notes a container's requested size, without treating a difference as a resize.
    pub fn note_size(&mut self, container: &str, runtime: &Settings) {
        if self.on(Level::Container(container)).next().is_some() {
            self.sizes.insert(container.to_owned(), Size::of(runtime));
        }
    }

    /// Whether a container that has claims now has another size than when they were made.
    pub fn is_resized(&self, container: &str, requested: &Settings) -> bool {
        self.sizes.get(container).is_some_and(|known| *known != Size::of(requested))
    }

    /// Ends the claims on a container's CPU or memory if that has been resized, and returns them.
    pub fn follow_resize(&mut self, container: &str, runtime: &Settings) -> Vec<OperatorClaim> {
        let Some(known) = self.sizes.get_mut(container) else { return Vec::new() };
        let (new, old) = (Size::of(runtime), std::mem::replace(known, Size::of(runtime)));
        self.release(|claim| {
            claim.level.as_deref() == Level::Container(container)
                && match claim.key.file.controller() {
                    Controller::Cpu => old.cpu != new.cpu,
                    Controller::Memory => old.memory != new.memory,
                    _ => false,
                }
        })
    }

    /// Whether a claim raises the pod's limit for this setting.
    pub fn raises_pod_limit(&self, key: &Key) -> bool {
        self.claims.iter().any(|claim| claim.key == *key && claim.pod_raise.is_some())
    }

    /// Returns the pod's limits that claims raise. Each grows by the sum of what the winning claims
    /// on its containers add, and by what `derived` adds to that limit.
    pub fn raised_pod_limits(
        &self,
        derived: impl Fn(&Key, Limit) -> Limit,
    ) -> impl Iterator<Item = (Manager, &Key, Value)> {
        self.pod_limits.iter().filter_map(move |(key, limit)| {
            let mut raises: BTreeMap<_, (&OperatorClaim, Limit)> = BTreeMap::new();
            for claim in self.claims.iter().filter(|claim| claim.key == *key) {
                let in_force = self.on(claim.level.as_deref()).find(|top| top.key == *key)?;
                if let Some(raise) = claim.pod_raise
                    && claim.value == in_force.value
                {
                    raises.insert(&claim.level, (claim, raise));
                }
            }
            let manager = raises.values().next()?.0.manager();
            let own = amount_of(Some(limit));
            let sum = raises.values().fold(own, |sum, (_, pod_raise)| sum.plus(*pod_raise));
            let value = value_of(sum.plus(derived(key, own)), &limit.or(&key.default_value()));
            Some((manager, key, value))
        })
    }
}

#[cfg(test)]
mod tests;
