//! Reads the history for `cgwarden events` and `cgwarden explain`.

use std::time::Duration;

use crate::{
    engine::Engine,
    report::Bound,
    store::{Database, Error, Filter},
};

const EVENTS_TIMEOUT: Duration = Duration::from_secs(15);
/// `explain` is of use without the history, so it waits less.
const LAST_DRIFTS_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the next matching events after `cursor`, and the cursor that follows them.
pub fn events(
    engine: &Engine,
    filter: Filter,
    mut cursor: i64,
) -> Result<(Vec<String>, i64), String> {
    query(engine, EVENTS_TIMEOUT, move |database| {
        Ok((database.events(&filter, &mut cursor)?, cursor))
    })
}

pub fn last_drifts(engine: &Engine, pod: String) -> Result<Vec<serde_json::Value>, String> {
    query(engine, LAST_DRIFTS_TIMEOUT, move |database| database.last_drifts(&pod))
}

fn query<T: Send + 'static>(
    engine: &Engine,
    timeout: Duration,
    query: impl FnOnce(&Database) -> Result<T, Error> + Send + 'static,
) -> Result<T, String> {
    engine.store().query(timeout, query).map_err(|error| {
        if matches!(error, Error::Slow) {
            engine.metrics().bound_reached(Bound::HistoryTimeout);
        }
        format!("cannot read the history: {error}")
    })
}
