//! Works out what the desired values of a cgroup need of its parent.
//!
//! The kernel applies burst, idle, protection and limits level by level. `sources/derived.rs` and
//! `tiers.rs` turn these needs into the parent's claims.

use cgwarden_model::{
    identity::Level,
    policy::Manager,
    setting::{BySetting, File, Key, Limit, Node, Settings, State, Value},
};

use crate::ledger::{Desired, DesiredSettings, Need, Needs, amount_of};

/// The files that protect memory, in every kind of cgroup.
pub const PROTECTION: [File; 2] = [File::MemoryMin, File::MemoryLow];

/// How far a pod may follow each setting of a container: to the value of the highest claim that has
/// `withPod`, even if another claim wins with a lower one.
#[derive(Default)]
pub(super) struct WithPod {
    enforced: BySetting<Limit>,
    if_enforced: BySetting<Limit>,
}

impl WithPod {
    /// Notes a claim below all that were noted before it.
    pub fn add(&mut self, key: &Key, value: &Value, is_audited: bool) {
        let amount = amount_of(Some(value));
        self.if_enforced.entry(key.clone()).or_insert(amount);
        if !is_audited {
            self.enforced.entry(key.clone()).or_insert(amount);
        }
    }

    /// Notes a claim above all that were noted before it.
    pub fn put_first(&mut self, key: &Key, value: &Value, is_audited: bool) {
        let amount = amount_of(Some(value));
        self.if_enforced.insert(key.clone(), amount);
        if !is_audited {
            self.enforced.insert(key.clone(), amount);
        }
    }

    /// Forgets the claims on a setting.
    pub fn clear(&mut self, key: &Key) {
        self.enforced.remove(key);
        self.if_enforced.remove(key);
    }
}

/// Whether a pod's value in this file caps its containers', and can be raised for them.
pub fn is_pod_limit(file: File, node: &Node) -> bool {
    // On v1 a pod's swap is not a limit of its own.
    file.is_limit() && !(file == File::SwapMax && node.is_v1(file))
}

/// Returns what a container's values need of its pod, or a pod's of its tier.
pub(super) fn of(
    all: &DesiredSettings,
    level: Level<&str>,
    requested: &Settings,
    with_pod: &WithPod,
    node: &Node,
) -> Needs {
    let need = |key: &Key, value: &Value, with_pod: &BySetting<Limit>| {
        let amount = amount_of(Some(value));
        let amount = match key.file {
            File::MemoryMin | File::MemoryLow => amount,
            _ if level == Level::Pod => return None,
            File::CpuBurst => amount,
            file if file == File::CpuIdle || is_pod_limit(file, node) => {
                amount.min(*with_pod.get(key)?)
            }
            _ => return None,
        };
        let requested = amount_of(requested.get(key));
        // A pod has room for what the runtime has asked for.
        let is_covered =
            is_pod_limit(key.file, node) && requested != Limit::Max && amount <= requested;
        (amount != Limit::At(0) && !is_covered).then_some(Need { amount, requested })
    };
    let mut needs = Needs::default();
    for (key, desired) in all {
        let enforced = claimed_value(desired);
        let if_enforced = audited_value(desired).or(enforced);
        for (value, with_pod, needs) in [
            (enforced, &with_pod.enforced, &mut needs.enforced),
            (if_enforced, &with_pod.if_enforced, &mut needs.if_enforced),
        ] {
            if let Some(need) = value.and_then(|value| need(key, value, with_pod)) {
                needs.insert(key.clone(), need);
            }
        }
    }
    needs
}

/// Kubelet sees to the parents of the runtime's values itself.
fn claimed_value(desired: &Desired) -> Option<&Value> {
    if desired.is_won_by(&Manager::Runtime) { None } else { desired.value() }
}

fn audited_value(desired: &Desired) -> Option<&Value> {
    desired.unmet.as_ref().filter(|unmet| unmet.status.state == State::Audit)?.value.as_ref()
}
