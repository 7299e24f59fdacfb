//! The ledger and the last good policies, as rows.

use cgwarden_model::{
    event::Event,
    identity::ManagedId,
    policy::{Catalog, NodeInfo, Stored},
};
use rusqlite::{Connection, OptionalExtension};
use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Writer, history};
use crate::ledger::{Ledger, Pause, Time};

/// What an earlier run left.
pub struct Restored {
    pub ledger: Ledger,
    pub catalog: Catalog,
    pub cluster: NodeInfo,
    pub pause: Option<Pause>,
}

/// Changes that are committed together.
#[derive(Debug, Default)]
pub struct Batch {
    /// Each record, or `None` for one that has ended.
    units: Vec<(ManagedId, Option<String>)>,
    meta: Vec<(&'static str, String)>,
    pub events: Vec<Event>,
}

impl Batch {
    /// Takes what is unsaved in the ledger.
    pub fn add_ledger(&mut self, ledger: &mut Ledger) {
        for id in ledger.take_unsaved() {
            let record = ledger
                .family(&id)
                .map(|(pod, container)| container.map_or_else(|| json(pod), json));
            self.units.push((id, record));
        }
        if let Some(curve) = ledger.take_unsaved_curve() {
            self.meta.push(("curve", json(&curve)));
        }
    }

    pub fn add_catalog(&mut self, catalog: &Catalog, cluster: &NodeInfo, pause: Option<Pause>) {
        self.meta.push(("pause", json(&pause)));
        self.meta.push(("node", json(cluster)));
        self.meta.push(("policies", json(&catalog.stored().collect::<Vec<_>>())));
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty() && self.meta.is_empty() && self.events.is_empty()
    }

    pub fn unit_ids(&self) -> impl Iterator<Item = &ManagedId> {
        self.units.iter().map(|(id, _)| id)
    }
}

impl Writer<'_> {
    pub fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        // Not rusqlite's transactions, which compile these two words anew each time.
        self.0.prepare_cached("BEGIN")?.execute([])?;
        let committed =
            self.write(batch).and_then(|()| Ok(self.0.prepare_cached("COMMIT")?.execute([])?));
        if !self.0.is_autocommit() {
            self.0.execute_batch("ROLLBACK")?;
        }
        committed.map(drop)
    }

    fn write(&self, batch: &Batch) -> Result<(), Error> {
        let run = |sql: &str, values: &[&str]| {
            self.0.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values))
        };
        for (id, record) in &batch.units {
            match (id, record) {
                (ManagedId::Pod(uid), Some(record)) => run(
                    "INSERT INTO pods VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                    &[uid.as_str(), record],
                ),
                (ManagedId::Pod(uid), None) => {
                    run("DELETE FROM pods WHERE uid = ?", &[uid.as_str()])
                }
                (ManagedId::Container(id), Some(record)) => run(
                    "INSERT INTO containers VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                    &[id.as_str(), record],
                ),
                (ManagedId::Container(id), None) => {
                    run("DELETE FROM containers WHERE id = ?", &[id.as_str()])
                }
            }?;
        }
        for (key, value) in &batch.meta {
            run("REPLACE INTO meta VALUES (?, ?)", &[key, value])?;
        }
        history::append(&self.0, &batch.events, self.1)
    }
}

/// Drops the pods of an earlier boot, and reads the rest.
pub(super) fn restore(connection: &Connection, boot: &str) -> Result<Restored, Error> {
    if meta::<String>(connection, "boot")?.as_deref() != Some(boot) {
        connection.execute_batch("DELETE FROM pods; DELETE FROM containers;")?;
        // Its end was on the earlier boot's clock.
        if matches!(meta(connection, "pause")?.flatten(), Some(Pause::Until(end)) if end != Time::MAX)
        {
            connection.execute_batch("DELETE FROM meta WHERE key = 'pause'")?;
        }
    }
    // Written every time, so that a database that cannot be written shows now.
    connection.execute("REPLACE INTO meta VALUES ('boot', ?)", [json(&boot)])?;
    let pods = records(connection, "SELECT record FROM pods")?;
    let containers = records(connection, "SELECT record FROM containers")?;
    let policies: Option<Vec<Stored>> = meta(connection, "policies")?;
    Ok(Restored {
        ledger: Ledger::restore(pods, containers, meta(connection, "curve")?),
        catalog: Catalog::restore(policies.unwrap_or_default()),
        cluster: meta(connection, "node")?.unwrap_or_default(),
        pause: meta(connection, "pause")?.flatten(),
    })
}

fn records<T: DeserializeOwned>(connection: &Connection, sql: &str) -> Result<Vec<T>, Error> {
    let mut query = connection.prepare(sql)?;
    let rows = query.query_map([], |row| row.get::<_, String>(0))?;
    rows.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}

fn meta<T: DeserializeOwned>(connection: &Connection, key: &str) -> Result<Option<T>, Error> {
    let text: Option<String> = connection
        .query_row("SELECT value FROM meta WHERE key = ?", [key], |row| row.get(0))
        .optional()?;
    Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have only string keys")
}
