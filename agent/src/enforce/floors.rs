//! KubeDirector's apps: their immutability while members run, and what `explain` says of a member.

use std::collections::BTreeSet;

use cgwarden_model::{
    identity::Name,
    policy::{Amounts, Catalog, Id, Member},
    setting::{DEFAULT_PERIOD, File, Limit, Quantity},
};

use super::{core::Core, policies::APP_CHANGED};
use crate::ledger::{Container, Pod, amount_of};

impl Core {
    fn apps_in_use(&self) -> BTreeSet<Id> {
        self.ledger
            .pods()
            .filter_map(|pod| Some(self.world.app(&pod.subject(None))?.0.clone()))
            .collect()
    }

    /// Keeps each app that has members here as it is, in the catalog that is about to be in force.
    pub fn hold_back_apps(&mut self, next: &mut Catalog) {
        for id in next.hold_back(&self.world.catalog, self.apps_in_use().into_iter()) {
            self.warn(Name::default(), format!("{id} was edited or deleted, which waits until its last member on this node has ended"));
        }
    }

    pub fn release_apps(&mut self) {
        let mut free: Vec<_> = self.world.catalog.held_back().cloned().collect();
        if !free.is_empty() {
            let in_use = self.apps_in_use();
            free.retain(|id| !in_use.contains(id));
        }
        for id in free {
            self.world.catalog.release(&id);
            self.mark_meta_unsaved();
            self.resolve_all(APP_CHANGED);
        }
    }

    pub fn floor_notes(&self, pod: &Pod, container: Option<&Container>) -> Vec<String> {
        let subject = pod.subject(None);
        let Some(container) = container.filter(|container| {
            container.name == Member::CONTAINER && Member::of(&pod.labels).is_some()
        }) else {
            return Vec::new();
        };
        let role = match self.world.role(&subject) {
            Ok(role) => role,
            Err(status) => {
                return vec![format!("it has no floor: {}", status.reason.unwrap_or_default())];
            }
        };
        let mut notes = Vec::new();
        let limit = |file: File| amount_of(container.runtime.claims.get(&file.into()));
        let requests =
            subject.declared(&container.name).map(|declared| declared.requests).unwrap_or_default();
        let Amounts { cpu, memory, .. } = role.minimums;
        let millis: fn(u64) -> String = |millis| format!("{millis}m");
        for (what, least, show, limit, request) in [
            ("CPU", cpu, millis, limit(File::CpuMax).scale(1000, DEFAULT_PERIOD), requests.cpu),
            ("memory", memory, Quantity::show_bytes, limit(File::MemoryMax), requests.memory),
        ] {
            for (kind, amount) in [("limit", Limit::amount(limit)), ("request", request)] {
                if let Some((amount, least)) =
                    amount.zip(least).filter(|(amount, least)| amount < least)
                {
                    notes.push(format!(
                        "its own {what} {kind} of {} is already below role {}'s minimum of {}",
                        show(amount),
                        role.id,
                        show(least)
                    ));
                }
            }
        }
        if !role.others.is_empty() {
            notes.push(format!(
                "no cgroup can enforce role {}'s minimum of {}",
                role.id,
                role.others.join(", ")
            ));
        }
        let held = self
            .world
            .app(&subject)
            .filter(|(id, _)| self.world.catalog.held_back().any(|held| held == *id));
        notes.extend(held.map(|(id, _)| {
            format!("an edit or deletion of {id} waits for its members on this node to end")
        }));
        notes
    }
}
