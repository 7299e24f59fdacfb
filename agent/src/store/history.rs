//! The event history.

use std::time::{SystemTime, UNIX_EPOCH};

use cgwarden_model::{
    event::Event,
    identity::{ContainerId, Name, PodUid, Target},
};
use rusqlite::{Connection, named_params, params};

use super::{error::Error, format1::json};

const PAGE: i64 = 256;

/// Which events to list.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// An empty list matches every type.
    pub types: Vec<String>,
    pub since: Option<SystemTime>,
    pub target: Option<Target>,
}

/// Adds events, and then drops all but the newest `kept`.
pub(super) fn append(connection: &Connection, events: &[Event], kept: u32) -> Result<(), Error> {
    if events.is_empty() {
        return Ok(());
    }
    let mut insert = connection.prepare_cached(
        "INSERT INTO events VALUES (NULL, ?1, ?2 ->> 'type', ?3, ?4, ?5, ?6, ?7, ?2)",
    )?;
    for event in events {
        let Name { namespace, pod, container, uid, id } = &event.name;
        let (uid, id) = (uid.as_ref().map(PodUid::as_str), id.as_ref().map(ContainerId::as_str));
        insert.execute(params![
            milliseconds(event.time),
            json(event),
            namespace,
            pod,
            container,
            uid,
            id
        ])?;
    }
    connection
        .prepare_cached("DELETE FROM events WHERE sequence <= ?")?
        .execute([connection.last_insert_rowid() - i64::from(kept)])?;
    Ok(())
}

pub fn events(
    reader: &Connection,
    filter: &Filter,
    cursor: &mut i64,
) -> Result<Vec<String>, Error> {
    let (namespace, pod, container, prefix) = match &filter.target {
        None => (None, None, None, None),
        Some(Target::Named { namespace, pod, container }) => {
            (Some(namespace), Some(pod), container.as_ref(), None)
        }
        Some(Target::IdPrefix(prefix)) => (None, None, None, Some(prefix)),
    };
    let newest: i64 =
        reader.query_row("SELECT coalesce(max(sequence), 0) FROM events", [], |row| row.get(0))?;
    let mut query = reader.prepare_cached(
        "SELECT sequence, record FROM events
             WHERE sequence > :cursor AND sequence <= :newest AND time >= :since
               AND (:types = '[]' OR type IN (SELECT value FROM json_each(:types)))
               AND (:namespace IS NULL OR namespace = :namespace AND pod = :pod)
               AND (:container IS NULL OR container = :container)
               AND (:prefix IS NULL OR substr(id, 1, length(:prefix)) = :prefix)
             ORDER BY sequence LIMIT :page",
    )?;
    let parameters = named_params! {
        ":cursor": *cursor, ":newest": newest, ":since": filter.since.map_or(0, milliseconds), ":types": json(&filter.types),
        ":namespace": namespace, ":pod": pod, ":container": container, ":prefix": prefix, ":page": PAGE,
    };
    let rows: Vec<(i64, String)> =
        query.query_map(parameters, |row| row.try_into())?.collect::<Result<_, _>>()?;
    *cursor = rows.last().map_or(newest, |(sequence, _)| *sequence);
    Ok(rows.into_iter().map(|(_, record)| record).collect())
}

pub fn last_drifts(reader: &Connection, pod: &str) -> Result<Vec<serde_json::Value>, Error> {
    let mut query = reader.prepare_cached(
            "SELECT record, max(sequence) FROM events WHERE type = 'drift' AND uid = ? GROUP BY id, record ->> 'file'",
        )?;
    let rows = query.query_map([pod], |row| row.get::<_, String>(0))?;
    rows.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}

fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}
