//! What the engine wants the CRI client to ask the runtime.

use std::{collections::BTreeSet, sync::Arc};

use cgwarden_model::identity::ContainerId;
use tokio::sync::Notify;

/// The queries that wait for the CRI client. Adding one wakes the client.
#[derive(Default)]
pub struct CriQueries {
    pending: CriRequest,
    wakeup: Arc<Notify>,
}

/// One round of queries.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CriRequest {
    /// The containers whose values may have changed.
    pub containers: BTreeSet<ContainerId>,
    /// Whether a container that the agent does not know may be running.
    pub list_unknown: bool,
    /// Whether the values of any container may have changed.
    pub all: bool,
}

impl CriQueries {
    pub fn wakeup(&self) -> Arc<Notify> {
        Arc::clone(&self.wakeup)
    }

    pub fn query(&mut self, id: &ContainerId) {
        self.pending.containers.insert(id.clone());
        self.wakeup.notify_one();
    }

    pub fn list_unknown(&mut self) {
        self.pending.list_unknown = true;
        self.wakeup.notify_one();
    }

    pub fn query_all(&mut self) {
        self.pending.all = true;
        self.wakeup.notify_one();
    }

    pub fn take(&mut self) -> CriRequest {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn queries_wake_the_client_and_merge_into_one_round() {
        let (mut cri, id) = (CriQueries::default(), ContainerId::new("c").unwrap());
        assert_eq!(cri.wakeup.notified().now_or_never(), None);
        cri.query(&id);
        cri.query(&id);
        cri.list_unknown();
        assert_eq!(cri.wakeup.notified().now_or_never(), Some(()));
        assert_eq!(
            cri.take(),
            CriRequest { containers: [id].into(), list_unknown: true, all: false }
        );
        assert_eq!(cri.take(), CriRequest::default());
    }
}
