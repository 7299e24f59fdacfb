//! Changes that are committed together.

use std::{collections::BTreeMap, sync::Arc};

use cgwarden_model::{
    event::Event,
    identity::ManagedId,
    policy::{NodeInfo, Stored},
    setting::Curve,
};

use super::format1::{ContainerRecord, PodRecord};
use crate::{
    claims::NodeContext,
    ledger::{Ledger, Managed},
    plan::Pause,
};

/// A copy of what has changed. The store thread turns it into JSON, away from the engine's lock.
#[derive(Default)]
pub struct Batch {
    pub(super) records: BTreeMap<ManagedId, Record>,
    pub(super) curve: Option<Curve>,
    pub(super) context: Option<ContextCopy>,
    pub(super) events: Vec<Event>,
}

pub(super) enum Record {
    Pod(Box<PodRecord>),
    Container(Box<ContainerRecord>),
    /// The pod or container has ended, and its row is deleted.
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
            Some(Managed::Pod(pod)) => Record::Pod(Box::new(pod.into())),
            Some(Managed::Container(_, container)) => Record::Container(Box::new(container.into())),
            None => Record::Ended,
        };
        Self {
            records: ids.into_iter().map(|id| (id.clone(), record(&id))).collect(),
            curve: ledger.take_unsaved_curve(),
            context: context.take_unsaved().then(|| ContextCopy {
                documents: context.catalog().stored().cloned().collect(),
                cluster: Arc::clone(context.cluster()),
                pause: context.asked_pause(),
            }),
            events: Vec::new(),
        }
    }

    pub fn of_events(events: Vec<Event>) -> Self {
        Self { events, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.curve.is_none()
            && self.context.is_none()
            && self.events.is_empty()
    }

    /// Adds later changes. Only the newest copy of each record is kept, so a backlog stays bounded.
    pub(super) fn merge(&mut self, later: Self) {
        self.records.extend(later.records);
        self.curve = later.curve.or(self.curve);
        self.context = later.context.or(self.context.take());
        self.events.extend(later.events);
    }
}
