//! Operators' claims on one pod, by the rules of Kubernetes's server-side apply.
//!
//! The one difference is that a claim which is forced out is kept beneath the new one, and so
//! comes back when that ends.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    policy::Manager,
    setting::{Bandwidth, Controller, DEFAULT_PERIOD, File, Key, Limit, Settings, Value},
};
use serde::{Deserialize, Serialize};

use super::Time;

/// Claims go by a container's name, so they outlast its restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Operators {
    /// The lowest first.
    holds: Vec<Hold>,
    /// What the runtime gave each container that has claims, to tell a resize by.
    sizes: BTreeMap<String, Size>,
    /// The pod's own limits without our lifts.
    pub pod_limits: Settings,
}

/// One manager's claim on one setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// `None` for the pod's own cgroup.
    pub container: Option<String>,
    pub key: Key,
    pub value: Value,
    pub manager: Arc<str>,
    pub since: Time,
    pub until: Option<Time>,
    pub reason: Option<String>,
    /// How much the pod's limit is raised for it. CPU time is for the usual period.
    pub lift: Option<Limit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Size {
    cpu: (Option<Value>, Limit),
    memory: Limit,
}

/// Someone's value for a setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub manager: Manager,
    pub value: Value,
    pub since: Time,
}

/// A claim's value as an amount that can be added up.
pub fn amount_of(value: Option<&Value>) -> Limit {
    let quota = value.and_then(Value::bandwidth).map(|given| given.quota_per(DEFAULT_PERIOD));
    quota.or(value.and_then(Value::limit)).unwrap_or(Limit::Max)
}

impl Size {
    fn of(runtime: &Settings) -> Self {
        let get = |file: File| runtime.get(&file.into());
        Self {
            cpu: (get(File::CpuWeight).cloned(), amount_of(get(File::CpuMax))),
            memory: amount_of(get(File::MemoryMax)),
        }
    }
}

impl Hold {
    fn is_on(&self, container: Option<&str>, key: &Key) -> bool {
        self.container.as_deref() == container && self.key == *key
    }

    pub fn manager(&self) -> Manager {
        Manager::Operator(Arc::clone(&self.manager))
    }
}

impl Operators {
    /// The claims on one cgroup, the highest first.
    pub fn holds<'a>(&'a self, container: Option<&'a str>) -> impl Iterator<Item = &'a Hold> {
        self.holds.iter().rev().filter(move |hold| hold.container.as_deref() == container)
    }

    /// Those who have the value that is in force. `below` are the other managers' claims, the highest first.
    pub fn owners(&self, container: Option<&str>, key: &Key, below: Vec<Owner>) -> Vec<Owner> {
        let held = self.holds(container).filter(|hold| hold.key == *key);
        let held = held.map(|hold| Owner {
            manager: hold.manager(),
            value: hold.value.clone(),
            since: hold.since,
        });
        let mut owners: Vec<_> = held.chain(below).collect();
        let in_force = owners.first().map(|owner| owner.value.clone());
        owners.retain(|owner| Some(&owner.value) == in_force.as_ref());
        owners
    }

    /// Makes all of these claims, or if one would change another's value and is not forced, none.
    pub fn claim(
        &mut self,
        holds: Vec<Hold>,
        force: bool,
        below: impl Fn(&Key) -> Vec<Owner>,
    ) -> Result<(), Vec<(Key, Owner)>> {
        let conflicts = holds.iter().filter(|_| !force).flat_map(|hold| {
            let owners =
                self.owners(hold.container.as_deref(), &hold.key, below(&hold.key)).into_iter();
            let others =
                owners.filter(|owner| owner.manager != hold.manager() && owner.value != hold.value);
            others.map(|owner| (hold.key.clone(), owner))
        });
        let conflicts: Vec<_> = conflicts.collect();
        if !conflicts.is_empty() {
            return Err(conflicts);
        }
        for hold in holds {
            self.holds.retain(|old| {
                old.manager != hold.manager || !old.is_on(hold.container.as_deref(), &hold.key)
            });
            self.holds.push(hold);
        }
        Ok(())
    }

    /// Ends some claims, and returns them.
    pub fn release(&mut self, which: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let released = self.holds.extract_if(.., |hold| which(hold)).collect();
        self.sizes
            .retain(|name, _| self.holds.iter().any(|hold| hold.container.as_ref() == Some(name)));
        released
    }

    pub fn expire(&mut self, now: Time) -> Vec<Hold> {
        self.release(|hold| hold.until.is_some_and(|until| until <= now))
    }

    pub fn count(&self) -> usize {
        self.holds.len()
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.holds.iter().filter_map(|hold| hold.until).min()
    }

    /// Takes these as a container's values from the runtime, with no resize.
    pub fn note_size(&mut self, container: &str, runtime: &Settings) {
        if self.holds(Some(container)).next().is_some() {
            self.sizes.insert(container.to_owned(), Size::of(runtime));
        }
    }

    /// Ends the claims on a container's CPU or memory if the runtime has resized that.
    pub fn follow(&mut self, container: &str, runtime: &Settings) -> Vec<Hold> {
        let Some(known) = self.sizes.get_mut(container) else { return Vec::new() };
        let (new, old) = (Size::of(runtime), std::mem::replace(known, Size::of(runtime)));
        self.release(|hold| {
            hold.container.as_deref() == Some(container)
                && match hold.key.file.controller() {
                    Controller::Cpu => old.cpu != new.cpu,
                    Controller::Memory => old.memory != new.memory,
                    _ => false,
                }
        })
    }

    pub fn lifts(&self, key: &Key) -> bool {
        self.holds.iter().any(|hold| hold.key == *key && hold.lift.is_some())
    }

    /// The pod's limits that are raised, each by what its containers' claims in force add.
    pub fn lifted(&self) -> impl Iterator<Item = (Manager, &Key, Value)> {
        self.pod_limits.iter().filter_map(|(key, limit)| {
            let mut lifts: BTreeMap<_, (&Hold, Limit)> = BTreeMap::new();
            for hold in self.holds.iter().filter(|hold| hold.key == *key) {
                let in_force = self.holds(hold.container.as_deref()).find(|top| top.key == *key)?;
                lifts.extend(
                    hold.lift
                        .filter(|_| hold.value == in_force.value)
                        .map(|lift| (&hold.container, (hold, lift))),
                );
            }
            let manager = lifts.values().next()?.0.manager();
            let sum = lifts.values().fold(amount_of(Some(limit)), |sum, (_, lift)| sum.plus(*lift));
            let value = match limit.bandwidth() {
                Some(given) => {
                    let period = given.period.unwrap_or(DEFAULT_PERIOD);
                    Value::Bandwidth(Bandwidth::new(sum.scale(period, DEFAULT_PERIOD), period))
                }
                None => Value::Limit(sum),
            };
            Some((manager, key, value))
        })
    }
}

#[cfg(test)]
mod tests;
