//! Reads and writes the rows that hold the ledger and the last good documents.

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, NodeInfo},
};
use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;

use super::{
    batch::{Batch, ContextCopy, Record},
    error::Error,
    format1::{
        ContainerRecord, CurveRecord, DocumentRecord, NodeRecord, PauseRecord, PodRecord, convert,
        json,
    },
};
use crate::{clock::Time, ledger::Ledger, plan::Pause};

/// The state that an earlier run has left.
pub struct Restored {
    pub ledger: Ledger,
    pub catalog: Catalog,
    pub cluster: NodeInfo,
    pub pause: Option<Pause>,
}

/// Writes all of a batch but its events.
pub fn write(connection: &Connection, batch: &Batch) -> Result<(), Error> {
    let run = |sql: &str, values: &[&str]| {
        connection.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values))
    };
    for (id, record) in &batch.records {
        let (key, upsert, delete) = match id {
            ManagedId::Pod(uid) => (
                uid.as_str(),
                "INSERT INTO pods VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                "DELETE FROM pods WHERE uid = ?",
            ),
            ManagedId::Container(id) => (
                id.as_str(),
                "INSERT INTO containers VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                "DELETE FROM containers WHERE id = ?",
            ),
        };
        match record {
            Record::Pod(pod) => run(upsert, &[key, &json(pod)]),
            Record::Container(container) => run(upsert, &[key, &json(container)]),
            Record::Ended => run(delete, &[key]),
        }?;
    }
    let set_meta = |key, value: String| run("REPLACE INTO meta VALUES (?, ?)", &[key, &value]);
    if let Some(curve) = batch.curve {
        set_meta("curve", json(&CurveRecord::from(curve)))?;
    }
    if let Some(ContextCopy { documents, cluster, pause }) = &batch.context {
        set_meta("pause", json(&pause.map(PauseRecord::from)))?;
        set_meta("node", json(&NodeRecord::from(&**cluster)))?;
        set_meta("policies", json(&convert::<_, DocumentRecord, Vec<_>>(documents)))?;
    }
    Ok(())
}

/// Drops the pods of an earlier boot, and reads the rest.
pub fn restore(connection: &Connection, boot: &str) -> Result<Restored, Error> {
    let mut pause = meta::<Option<PauseRecord>>(connection, "pause")?.flatten().map(Pause::from);
    if meta::<String>(connection, "boot")?.as_deref() != Some(boot) {
        connection.execute_batch("DELETE FROM pods; DELETE FROM containers;")?;
        // The end of a timed pause was a time on the earlier boot's clock.
        if pause.take_if(|pause| matches!(pause, Pause::Until(end) if *end != Time::MAX)).is_some()
        {
            connection.execute_batch("DELETE FROM meta WHERE key = 'pause'")?;
        }
    }
    // The boot id is written at every start, so that a database that cannot be written shows now.
    connection.execute("REPLACE INTO meta VALUES ('boot', ?)", [json(&boot)])?;
    let pods = records::<PodRecord, _>(connection, "SELECT record FROM pods")?;
    let containers = records::<ContainerRecord, _>(connection, "SELECT record FROM containers")?;
    let curve = meta::<CurveRecord>(connection, "curve")?.map(Into::into);
    let documents = meta::<Vec<DocumentRecord>>(connection, "policies")?;
    Ok(Restored {
        ledger: Ledger::restore(pods, containers, curve),
        catalog: Catalog::restore(convert(documents.unwrap_or_default())),
        cluster: meta::<NodeRecord>(connection, "node")?.map(Into::into).unwrap_or_default(),
        pause,
    })
}

fn records<R: DeserializeOwned + Into<T>, T>(
    connection: &Connection,
    sql: &str,
) -> Result<Vec<T>, Error> {
    let mut query = connection.prepare(sql)?;
    let rows = query.query_map([], |row| row.get::<_, String>(0))?;
    rows.map(|text| Ok(serde_json::from_str::<R>(&text?)?.into())).collect()
}

fn meta<T: DeserializeOwned>(connection: &Connection, key: &str) -> Result<Option<T>, Error> {
    let text: Option<String> = connection
        .query_row("SELECT value FROM meta WHERE key = ?", [key], |row| row.get(0))
        .optional()?;
    Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
}
