//! The bounds on queues, pools and connections.

/// A bound that the metrics count each time it is reached. `docs/metrics.md` gives its size.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    AdminConnections,
    Containers,
    EventStreams,
    HistoryTimeout,
    HookConnections,
    HttpConnections,
    Reclaims,
    Scrapes,
    StoreTimeout,
}

impl Bound {
    pub const ALL: [Self; 9] = [
        Self::AdminConnections,
        Self::Containers,
        Self::EventStreams,
        Self::HistoryTimeout,
        Self::HookConnections,
        Self::HttpConnections,
        Self::Reclaims,
        Self::Scrapes,
        Self::StoreTimeout,
    ];

    /// Returns the value of the `bound` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::AdminConnections => "admin-connections",
            Self::Containers => "containers",
            Self::EventStreams => "event-streams",
            Self::HistoryTimeout => "history-timeout",
            Self::HookConnections => "hook-connections",
            Self::HttpConnections => "http-connections",
            Self::Reclaims => "reclaims",
            Self::Scrapes => "scrapes",
            Self::StoreTimeout => "store-timeout",
        }
    }
}
