//! The commands that need a running agent.

use std::{collections::BTreeMap, time::Duration};

use cgwarden_model::fleet::ObserverReport;
use cgwarden_proto::admin::{
    AdviseRequest, AdviseResponse, Change, ClaimRequest, Container, DiffRequest, EventsRequest,
    ExplainRequest, ExplainResponse, GetRequest, Observer, ObserversRequest, PauseRequest,
    PauseResponse, RestoreRequest, RestoreResponse, ResumeRequest, ResumeResponse, RolloutsRequest,
    RolloutsResponse, UsageRequest, UsageResponse, admin_client::AdminClient,
};
use tonic::transport::Channel;

use crate::{
    AgentError,
    claim::{ClaimEdit, ClaimOptions},
    events::{EventFilter, EventStream},
};

/// A client of one agent.
///
/// A target is `namespace/pod`, `namespace/pod/container`, or the start of a container id.
#[derive(Clone, Debug)]
pub struct Client {
    admin: AdminClient<Channel>,
}

impl Client {
    /// Creates a client over a channel to the agent's admin API.
    pub fn new(channel: Channel) -> Self {
        Self { admin: AdminClient::new(channel).max_decoding_message_size(usize::MAX) }
    }

    /// Lists the containers that the agent tracks.
    pub async fn get(&mut self) -> Result<Vec<Container>, AgentError> {
        Ok(self.admin.get(GetRequest {}).await?.into_inner().containers)
    }

    /// Says how the agent sees each kind of kernel event.
    pub async fn observers(&mut self) -> Result<Vec<ObserverReport>, AgentError> {
        let observers = self.admin.observers(ObserversRequest {}).await?.into_inner().observers;
        let report =
            |Observer { feature, mechanism, reason }| ObserverReport { feature, mechanism, reason };
        Ok(observers.into_iter().map(report).collect())
    }

    /// Describes each setting of a container, or of a pod and its containers.
    pub async fn explain(&mut self, target: &str) -> Result<ExplainResponse, AgentError> {
        Ok(self.admin.explain(ExplainRequest { target: target.into() }).await?.into_inner())
    }

    /// Streams the events that match the filter, oldest first.
    pub async fn events(&mut self, filter: EventFilter) -> Result<EventStream, AgentError> {
        let request = EventsRequest {
            types: filter.types,
            since_milliseconds: filter.since.map(milliseconds),
            target: filter.target.unwrap_or_default(),
            follow: filter.follow,
        };
        Ok(EventStream::new(self.admin.events(request).await?.into_inner()))
    }

    /// Reads each container's counters. [`Readings`](crate::usage::Readings) turns them into rates.
    pub async fn usage(&mut self) -> Result<UsageResponse, AgentError> {
        Ok(self.admin.measure(UsageRequest {}).await?.into_inner())
    }

    /// Finds the containers that would gain from a policy or a resize, in a target or on the whole node.
    pub async fn advise(&mut self, target: Option<&str>) -> Result<AdviseResponse, AgentError> {
        let request = AdviseRequest { target: target.unwrap_or_default().into() };
        Ok(self.admin.advise(request).await?.into_inner())
    }

    /// Edits one manager's claims on a target, all or nothing, and returns the values that change.
    pub async fn claim(
        &mut self,
        target: &str,
        manager: &str,
        edit: ClaimEdit,
        options: ClaimOptions,
    ) -> Result<Vec<Change>, AgentError> {
        let ClaimOptions { force_conflicts, ttl, with_pod, reason, dry_run } = options;
        let (values, release, exact) = match edit {
            ClaimEdit::Set(values) => (values, Vec::new(), false),
            ClaimEdit::Unset(files) => (BTreeMap::new(), files, false),
            ClaimEdit::Apply(values) => (values, Vec::new(), true),
        };
        let request = ClaimRequest {
            target: target.into(),
            manager: manager.into(),
            values,
            release,
            exact,
            force_conflicts,
            ttl_milliseconds: ttl.map(milliseconds),
            with_pod,
            reason,
            dry_run,
        };
        Ok(self.admin.apply(request).await?.into_inner().changes)
    }

    /// Returns what these policy files would change on the node.
    /// [`read_all`](crate::files::read_all) reads them from paths.
    pub async fn diff(
        &mut self,
        files: BTreeMap<String, Vec<u8>>,
    ) -> Result<Vec<Change>, AgentError> {
        Ok(self.admin.diff(DiffRequest { files }).await?.into_inner().changes)
    }

    /// Lists the pods that are in a gated change or wait for one, for one policy or for all.
    /// The policy's name may have the `policy/` prefix that it has as a manager.
    pub async fn rollout_status(
        &mut self,
        policy: Option<&str>,
    ) -> Result<RolloutsResponse, AgentError> {
        let mut response = self.admin.rollouts(RolloutsRequest {}).await?.into_inner();
        if let Some(policy) = policy {
            let name = policy.trim_start_matches("policy/");
            response.pods.retain(|pod| pod.policy.as_deref() == Some(name));
        }
        Ok(response)
    }

    /// Stops the repair of drift for a target, or for the whole node if there is no target.
    pub async fn pause(
        &mut self,
        target: Option<&str>,
        ttl: Option<Duration>,
        reason: Option<String>,
    ) -> Result<PauseResponse, AgentError> {
        let request = PauseRequest {
            target: target.unwrap_or_default().into(),
            ttl_milliseconds: ttl.map(milliseconds),
            reason,
        };
        Ok(self.admin.pause(request).await?.into_inner())
    }

    /// Ends the pause of a target, or every pause if there is no target.
    pub async fn resume(&mut self, target: Option<&str>) -> Result<ResumeResponse, AgentError> {
        let request = ResumeRequest { target: target.unwrap_or_default().into() };
        Ok(self.admin.resume(request).await?.into_inner())
    }

    /// Puts back the values that the agent changed, and pauses it.
    /// [`ensure_complete`](crate::restore::ensure_complete) checks whether anything is pending.
    pub async fn restore(&mut self) -> Result<RestoreResponse, AgentError> {
        Ok(self.admin.restore(RestoreRequest {}).await?.into_inner())
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
