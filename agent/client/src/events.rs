//! The input and the result of [`Client::events`](crate::Client::events).

use std::time::Duration;

use cgwarden_proto::admin::EventsResponse;
use tonic::Streaming;

use crate::AgentError;

/// Selects events from the history. The default selects all that are stored.
#[derive(Clone, Debug, Default)]
pub struct EventFilter {
    /// Only events about this pod or container.
    pub target: Option<String>,
    /// Only events of these types. An empty list selects every type.
    pub types: Vec<String>,
    /// Only events newer than this.
    pub since: Option<Duration>,
    /// Whether the stream stays open for new events.
    pub follow: bool,
}

/// The events that an agent sends, oldest first.
#[derive(Debug)]
pub struct EventStream {
    responses: Streaming<EventsResponse>,
}

impl EventStream {
    pub(crate) fn new(responses: Streaming<EventsResponse>) -> Self {
        Self { responses }
    }

    /// Waits for the next event. Returns `None` at the end of the stream.
    pub async fn next(&mut self) -> Result<Option<RawEvent>, AgentError> {
        Ok(self.responses.message().await?.map(|response| RawEvent { json: response.json }))
    }
}

/// An event as the agent stored it. It has no fixed type, because the history can contain events
/// that another version of the agent wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawEvent {
    /// The event as a JSON object on one line.
    pub json: String,
}

impl RawEvent {
    /// Parses the event's JSON.
    pub fn parse(&self) -> serde_json::Result<serde_json::Value> {
        serde_json::from_str(&self.json)
    }
}
