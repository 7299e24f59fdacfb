//! The event history.

use std::{
    collections::HashSet,
    time::{SystemTime, UNIX_EPOCH},
};

use cgwarden_model::{
    event::Event,
    identity::{Name, Target},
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

/// A row of the `events` table.
pub(super) struct Row {
    /// The row gets this sequence number, unless the table's next one is higher.
    pub least_sequence: i64,
    time: i64,
    /// The namespace, the names of the pod and the container, the pod's uid and the container's id.
    names: [Option<String>; 5],
    record: String,
    is_protected: bool,
}

impl From<&Event> for Row {
    fn from(event: &Event) -> Self {
        let Name { namespace, pod, container, uid, id, tier: _ } = event.name.clone();
        let (uid, id) = (uid.map(|uid| uid.to_string()), id.map(|id| id.to_string()));
        Self {
            least_sequence: 0,
            time: milliseconds(event.time),
            names: [namespace, pod, container, uid, id],
            record: json(event),
            is_protected: event.is_protected(),
        }
    }
}

/// The condition for the events of [`Event::is_protected`].
const IS_PROTECTED: &str = "type IN ('oom', 'operator', 'override')";

/// Decides which events are dropped. Protected events only make way for newer ones of their class.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    kept: u32,
    /// Up to this sequence number only protected events are left.
    pruned_to: i64,
    /// How many protected events there are, once they have been counted.
    protected: Option<i64>,
}

impl Retention {
    pub fn new(kept: u32) -> Self {
        Self { kept, pruned_to: 0, protected: None }
    }

    fn prune(&mut self, connection: &Connection, newest: i64, added: &[Row]) -> Result<(), Error> {
        let (from, to) = (self.pruned_to, newest - i64::from(self.kept));
        if to > from {
            let sql = format!(
                "DELETE FROM events WHERE sequence > ? AND sequence <= ? AND NOT {IS_PROTECTED}"
            );
            connection.prepare_cached(&sql)?.execute([from, to])?;
            self.pruned_to = to;
        }
        let added: i64 = added.iter().map(|row| i64::from(row.is_protected)).sum();
        // Counting reads the whole table, so it waits until the class can be full.
        if added == 0 || to <= 0 {
            return Ok(());
        }
        let count = if let Some(count) = self.protected {
            count + added
        } else {
            let sql = format!("SELECT count(*) FROM events WHERE {IS_PROTECTED}");
            connection.query_row(&sql, [], |row| row.get(0))?
        };
        let excess = (count - i64::from(self.kept)).max(0);
        let sql = format!(
            "DELETE FROM events WHERE sequence IN
                 (SELECT sequence FROM events WHERE {IS_PROTECTED} ORDER BY sequence LIMIT ?)"
        );
        connection.prepare_cached(&sql)?.execute([excess])?;
        self.protected = Some(count - excess);
        Ok(())
    }
}

/// Adds events, and drops the old ones that they replace. Returns the last one's sequence number.
pub(super) fn append(
    connection: &Connection,
    rows: &[Row],
    retention: &mut Retention,
) -> Result<Option<i64>, Error> {
    if rows.is_empty() {
        return Ok(None);
    }
    let mut insert = connection.prepare_cached(
        "INSERT INTO events VALUES (?1, ?2, ?3 ->> 'type', ?4, ?5, ?6, ?7, ?8, ?3)",
    )?;
    let mut sequence = last_sequence(connection)?;
    for Row { least_sequence, time, names: [namespace, pod, container, uid, id], record, .. } in
        rows
    {
        sequence = (sequence + 1).max(*least_sequence);
        insert.execute(params![sequence, time, record, namespace, pod, container, uid, id])?;
    }
    retention.prune(connection, sequence, rows)?;
    Ok(Some(sequence))
}

pub(super) fn last_sequence(connection: &Connection) -> Result<i64, Error> {
    let mut query = connection.prepare_cached("SELECT coalesce(max(sequence), 0) FROM events")?;
    Ok(query.query_row([], |row| row.get(0))?)
}

pub(super) fn all_rows(connection: &Connection) -> Result<Vec<Row>, Error> {
    let mut query = connection.prepare(&format!(
        "SELECT sequence, time, namespace, pod, container, uid, id, record, {IS_PROTECTED} FROM events"
    ))?;
    let rows = query.query_map([], |row| {
        let (least_sequence, time, namespace, pod, container, uid, id, record, is_protected) =
            row.try_into()?;
        let names = [namespace, pod, container, uid, id];
        Ok(Row { least_sequence, time, names, record, is_protected })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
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
    let newest = last_sequence(reader)?;
    let mut query = reader.prepare_cached(
        "SELECT sequence, CAST(record AS BLOB) FROM events
             WHERE sequence > :cursor AND sequence <= :newest AND time >= :since
               AND (:types = '[]' OR type IN (SELECT value FROM json_each(:types)))
               AND (:namespace IS NULL OR namespace = :namespace AND pod = :pod)
               AND (:container IS NULL OR container = :container)
               AND (:prefix IS NULL OR substr(id, 1, length(:prefix)) = :prefix)
               AND json_valid(record)
             ORDER BY sequence LIMIT :page",
    )?;
    let parameters = named_params! {
        ":cursor": *cursor, ":newest": newest, ":since": filter.since.map_or(0, milliseconds), ":types": json(&filter.types),
        ":namespace": namespace, ":pod": pod, ":container": container, ":prefix": prefix, ":page": PAGE,
    };
    let rows: Vec<(i64, Vec<u8>)> =
        query.query_map(parameters, |row| row.try_into())?.collect::<Result<_, _>>()?;
    *cursor = rows.last().map_or(newest.max(*cursor), |(sequence, _)| *sequence);
    Ok(rows.iter().map(|(_, record)| String::from_utf8_lossy(record).into()).collect())
}

/// Returns the newest drift event of each file of a pod and its containers. A denied write has
/// changed nothing, so it does not count.
pub fn last_drifts(reader: &Connection, pod: &str) -> Result<Vec<serde_json::Value>, Error> {
    // The index gives this order, so SQLite has nothing to sort.
    let mut query = reader.prepare_cached(
        "SELECT id, record ->> 'file', CAST(record AS BLOB) FROM events
             WHERE type = 'drift' AND uid = ? AND json_valid(record)
                 AND record ->> 'action' IS NOT 'denied'
             ORDER BY sequence DESC",
    )?;
    let (mut seen, mut newest) = (HashSet::<[Option<String>; 2]>::new(), Vec::new());
    let mut rows = query.query([pod])?;
    while let Some(row) = rows.next()? {
        if seen.insert([row.get(0)?, row.get(1)?]) {
            newest.extend(serde_json::from_slice(&row.get::<_, Vec<u8>>(2)?).ok());
        }
    }
    Ok(newest)
}

fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}
