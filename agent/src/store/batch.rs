//! Changes that are committed together.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    event::Event,
    identity::{ContainerId, ManagedId},
    policy::{NodeInfo, Stored},
    setting::Curve,
};

use super::format1::{ContainerRecord, LeftoverRecord, PodRecord, TierRecord};
use crate::{
    claims::NodeContext,
    ledger::{Ledger, Managed},
    plan::Pause,
};

/// A copy of what has changed. The store thread turns it into JSON, away from the engine's lock.
#[derive(Default)]
pub struct Batch {
    pub(super) records: BTreeMap<ManagedId, Record>,
    /// `None` deletes a leftover's row.
    pub(super) leftovers: BTreeMap<ContainerId, Option<LeftoverRecord>>,
    pub(super) curve: Option<Curve>,
    pub(super) context: Option<ContextCopy>,
    pub(super) events: Vec<Event>,
}

pub(super) enum Record {
    Tier(Box<TierRecord>),
    Pod(Box<PodRecord>),
    Container(Box<ContainerRecord>),
    /// The cgroup has ended, and its row is deleted.
    Ended,
}

/// The stored parts of the [`NodeContext`].
pub(super) struct ContextCopy {
    pub documents: Vec<Stored>,
    pub cluster: Arc<NodeInfo>,
    pub pause: Option<Pause>,
}

impl Batch {
    /// Copies what is unsaved, and marks it as saved.
    pub fn of_unsaved(ledger: &mut Ledger, context: &mut NodeContext) -> Self {
        let ids = ledger.take_unsaved();
        let record = |id: &ManagedId| match ledger.get(id) {
            Some(Managed::Tier(tier)) => Record::Tier(Box::new(tier.into())),
            Some(Managed::Pod(pod)) => Record::Pod(Box::new(pod.into())),
            Some(Managed::Container(_, container)) => Record::Container(Box::new(container.into())),
            None => Record::Ended,
        };
        Self {
            records: ids.into_iter().map(|id| (id.clone(), record(&id))).collect(),
            leftovers: (ledger.leftovers.take_unsaved())
                .map(|(id, leftover)| (id, leftover.map(Into::into)))
                .collect(),
            curve: ledger.take_unsaved_curve(),
            context: context.take_unsaved().then(|| ContextCopy {
                documents: context.catalog().stored().cloned().collect(),
                cluster: Arc::clone(context.cluster()),
                pause: context.asked_pause(),
            }),
            events: Vec::new(),
        }
    }

    #[must_use]
    pub fn with_events(self, events: Vec<Event>) -> Self {
        Self { events, ..self }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.leftovers.is_empty()
            && self.curve.is_none()
            && self.context.is_none()
            && self.events.is_empty()
    }

    /// Adds later changes, and returns how many of their events had no room. Only the newest copy
    /// of each record is kept, so a backlog stays bounded.
    pub(super) fn merge(&mut self, later: Self) -> u64 {
        self.records.extend(later.records);
        self.leftovers.extend(later.leftovers);
        self.curve = later.curve.or(self.curve);
        self.context = later.context.or(self.context.take());
        let mut dropped = 0;
        for event in later.events {
            if event.fits_behind(self.events.len()) {
                self.events.push(event);
            } else {
                dropped += 1;
            }
        }
        dropped
    }
}
