//! Works out the desired values that cgroups would have under other claims, and changes nothing.

use std::collections::HashMap;

use cgwarden_model::{identity::ManagedId, setting::Settings};

use super::{
    claim::{Claimed, Inputs},
    context::NodeContext,
    gates,
    rank::Ranked,
    tiers,
};
use crate::{
    clock::Time,
    ledger::{DesiredSettings, InPod, Ledger, Managed, Needs, OperatorClaims},
};

/// Ask it about children before their parents, whose claims are derived from the children's.
pub struct DryRun<'a> {
    pub context: &'a NodeContext,
    /// The operators' claims, in place of those that each pod has.
    operators: Option<&'a OperatorClaims>,
    /// The files that hold the next pod's own limits, for a pod that no claim has raised yet.
    pub pod_files: Settings,
    pub now: Time,
    needs: HashMap<ManagedId, Needs>,
    /// The bytes of `memory.min` that the cgroups so far would be granted.
    coming_protected: u64,
    /// The bytes of `memory.min` that those cgroups are granted now.
    present_protected: u64,
}

impl<'a> DryRun<'a> {
    pub fn new(context: &'a NodeContext, operators: Option<&'a OperatorClaims>, now: Time) -> Self {
        let (pod_files, needs) = (Settings::new(), HashMap::new());
        Self {
            context,
            operators,
            pod_files,
            now,
            needs,
            coming_protected: 0,
            present_protected: 0,
        }
    }

    /// Returns the desired values by cgroup v2 name.
    pub fn desired(&mut self, ledger: &Ledger, managed: Managed<'_>) -> DesiredSettings {
        let Ranked { desired, needs, protected, .. } = self.rank(ledger, managed);
        if needs != *managed.cgroup().needs() {
            self.needs.insert(managed.id(), needs);
        }
        self.coming_protected += protected;
        self.present_protected += managed.cgroup().protected();
        desired
    }

    /// Returns what a cgroup would need of its parent, as far as it has been asked about.
    pub fn needs<'b>(&'b self, managed: Managed<'b>) -> &'b Needs {
        self.needs.get(&managed.id()).unwrap_or(managed.cgroup().needs())
    }

    fn rank(&self, ledger: &Ledger, managed: Managed<'_>) -> Ranked {
        let in_pod = match managed {
            Managed::Tier(tier) => {
                let below: Vec<_> = ledger.in_tier(&tier.path).map(|one| self.needs(one)).collect();
                return tiers::rank(self.context, &below);
            }
            Managed::Pod(pod) => InPod { pod, container: None },
            Managed::Container(pod, container) => InPod { pod, container: Some(container) },
        };
        let mut inputs = Inputs::new(ledger, self.context, in_pod, self.now);
        inputs.operators = self.operators.unwrap_or(inputs.operators);
        inputs.protected.by_others = (inputs.protected.by_others + self.coming_protected)
            .saturating_sub(self.present_protected);
        if let Claimed::Pod { members, files, .. } = &mut inputs.cgroup {
            *files = &self.pod_files;
            for member in members {
                member.needs = self.needs(Managed::Container(in_pod.pod, member.container));
            }
        }
        gates::rank_with_awaited(&inputs, managed.cgroup())
    }
}
