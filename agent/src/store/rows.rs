//! Reads and writes the rows that hold the ledger and the last good documents.

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, NodeInfo},
    setting::quote,
};
use rusqlite::Connection;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{
    batch::{Batch, ContextCopy, Record},
    error::Error,
    format1::{
        ContainerRecord, CurveRecord, DocumentRecord, LeftoverRecord, NodeRecord, PauseRecord,
        PodRecord, TierRecord, convert, json,
    },
};
use crate::{clock::Time, ledger::Ledger, plan::Pause};

/// The state that an earlier run has left.
#[derive(Default)]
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
            ManagedId::Tier(path) => (
                path.as_str(),
                "REPLACE INTO meta VALUES ('tier/' || ?1, ?2)",
                "DELETE FROM meta WHERE key = 'tier/' || ?",
            ),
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
            Record::Tier(tier) => run(upsert, &[key, &json(tier)]),
            Record::Pod(pod) => run(upsert, &[key, &json(pod)]),
            Record::Container(container) => run(upsert, &[key, &json(container)]),
            Record::Ended => run(delete, &[key]),
        }?;
    }
    let set_meta =
        |key: &str, value: String| run("REPLACE INTO meta VALUES (?, ?)", &[key, &value]);
    for (id, leftover) in &batch.leftovers {
        let key = format!("leftover/{id}");
        match leftover {
            Some(leftover) => set_meta(&key, json(leftover)),
            None => run("DELETE FROM meta WHERE key = ?", &[&key]),
        }?;
    }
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

/// Drops what an earlier boot has left of its pods, and notes this boot.
pub fn begin_boot(connection: &Connection, boot: &str) -> Result<(), Error> {
    let mut reader = Reader { connection, problems: &mut Vec::new() };
    if !reader.is_of_boot(boot)? {
        connection.execute_batch(
            "DELETE FROM pods; DELETE FROM containers; DELETE FROM meta WHERE key GLOB 'leftover/*' OR key GLOB 'tier/*';",
        )?;
        if reader.pause()?.is_some_and(ends_with_boot) {
            connection.execute_batch("DELETE FROM meta WHERE key = 'pause'")?;
        }
    }
    // The boot id is written at every start, so that a database that cannot be written shows now.
    connection.execute("REPLACE INTO meta VALUES ('boot', ?)", [json(&boot)])?;
    Ok(())
}

/// The end of a timed pause is a time on one boot's clock.
fn ends_with_boot(pause: Pause) -> bool {
    matches!(pause, Pause::Until(end) if end != Time::MAX)
}

/// Reads what holds in this boot. A record that cannot be read is skipped, and added to `problems`.
pub fn restore(
    connection: &Connection,
    boot: &str,
    problems: &mut Vec<String>,
) -> Result<Restored, Error> {
    let mut reader = Reader { connection, problems };
    let (mut pause, curve) =
        (reader.pause()?, reader.meta::<CurveRecord>("curve")?.map(Into::into));
    let mut ledger = Ledger::restore(Vec::new(), Vec::new(), curve);
    if reader.is_of_boot(boot)? {
        let pods: Vec<PodRecord> = reader.records("pod", "SELECT uid, record FROM pods")?;
        let containers: Vec<ContainerRecord> =
            reader.records("container", "SELECT id, record FROM containers")?;
        let leftovers: Vec<LeftoverRecord> =
            reader.records("value", "SELECT key, value FROM meta WHERE key GLOB 'leftover/*'")?;
        ledger = Ledger::restore(convert(pods), convert(containers), curve);
        let tiers: Vec<TierRecord> =
            reader.records("value", "SELECT key, value FROM meta WHERE key GLOB 'tier/*'")?;
        ledger.restore_tiers(tiers.into_iter().filter_map(TierRecord::parse));
        ledger.leftovers = leftovers.into_iter().filter_map(LeftoverRecord::parse).collect();
    } else {
        pause.take_if(|pause| ends_with_boot(*pause));
    }
    let documents: Vec<Box<RawValue>> = reader.meta("policies")?.unwrap_or_default();
    let documents = documents.iter().enumerate().filter_map(|(index, text)| {
        reader.parse::<DocumentRecord>("document", &index.to_string(), text.get().as_bytes())
    });
    let (catalog, refused) = Catalog::restore(convert(documents.collect::<Vec<_>>()));
    let cluster = reader.meta::<NodeRecord>("node")?.map(Into::into).unwrap_or_default();
    problems.extend(refused.iter().map(|(origin, problem)| {
        format!("a stored document cannot be read, and is skipped: {}", problem.in_file(origin))
    }));
    Ok(Restored { ledger, catalog, cluster, pause })
}

struct Reader<'a> {
    connection: &'a Connection,
    problems: &'a mut Vec<String>,
}

impl Reader<'_> {
    /// A damaged boot id counts as this boot's. A pod that has ended is soon dropped anyway.
    fn is_of_boot(&mut self, boot: &str) -> Result<bool, Error> {
        Ok(self.meta::<String>("boot")?.is_none_or(|stored| stored == boot))
    }

    fn pause(&mut self) -> Result<Option<Pause>, Error> {
        Ok(self.meta::<Option<PauseRecord>>("pause")?.flatten().map(Pause::from))
    }

    fn meta<R: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<R>, Error> {
        let sql = format!("SELECT key, value FROM meta WHERE key = '{key}'");
        Ok(self.records("value", &sql)?.pop())
    }

    /// `sql` selects each record's key and its JSON.
    fn records<R: DeserializeOwned>(&mut self, kind: &str, sql: &str) -> Result<Vec<R>, Error> {
        let (mut query, mut records) = (self.connection.prepare(sql)?, Vec::new());
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let key = row.get_ref(0)?.as_str().unwrap_or_default();
            records.extend(self.parse(kind, key, row.get_ref(1)?.as_bytes().unwrap_or_default()));
        }
        Ok(records)
    }

    fn parse<R: DeserializeOwned>(&mut self, kind: &str, key: &str, text: &[u8]) -> Option<R> {
        let report = |error| {
            let key = quote(key);
            self.problems
                .push(format!("the stored {kind} {key} is damaged, and is skipped: {error}"))
        };
        serde_json::from_slice(text).map_err(report).ok()
    }
}
