//! Tests of the database, of the store thread and of the stored format.

use std::{cell::RefCell, fs};

use cgwarden_model::{
    event::{Detail, Event},
    identity::{ContainerId, Level, ManagedId, Name, Target},
    setting::{Curve, File, Key, Node, Value},
};
use futures_util::FutureExt;
use rusqlite::Connection;

use super::{
    database::FILE_NAME,
    format1::{ContainerRecord, PodRecord, json},
    *,
};
use crate::{
    claims::{NodeContext, NodeOptions},
    ledger::{Ledger, PodInfo},
};

/// A database in which every stored field has a value that is not its default. It must never change.
const FORMAT_1_FULL: &str = include_str!("../../../tests/fixtures/state/format-1-full.sql");
/// A database from before format 1 had its optional fields. It must never change either.
const FORMAT_1: &str = include_str!("../../../tests/fixtures/state/format-1.sql");

/// Returns what would be left of a ledger after it was stored and read again.
pub fn as_after_restart(ledger: &Ledger) -> Ledger {
    fn reread<R: serde::Serialize + serde::de::DeserializeOwned>(record: &R) -> R {
        serde_json::from_str(&json(record)).unwrap()
    }
    let pods = ledger.pods().map(|pod| reread(&PodRecord::from(pod)).into());
    let containers = ledger.containers().map(|one| reread(&ContainerRecord::from(one)).into());
    Ledger::restore(pods.collect(), containers.collect(), None)
}

fn warning(pod: &str, message: &str) -> Event {
    let name = Name {
        namespace: Some("shop".into()),
        pod: Some(pod.into()),
        id: ContainerId::new("abc").ok(),
        ..Name::default()
    };
    Event::new(name, Detail::Warning { message: message.into() })
}

fn append(store: &Database, events: impl IntoIterator<Item = Event>) {
    store.commit(&Batch::of_events(events.into_iter().collect())).unwrap();
}

fn history(store: &Database, filter: &Filter) -> Vec<String> {
    let mut cursor = 0;
    std::iter::from_fn(|| {
        Some(store.events(filter, &mut cursor).unwrap()).filter(|page| !page.is_empty())
    })
    .flatten()
    .collect()
}

fn folder_with(sql: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    Connection::open(folder.path().join(FILE_NAME)).unwrap().execute_batch(sql).unwrap();
    folder
}

#[test]
fn format_1_opens_whole() {
    let folder = folder_with(FORMAT_1);
    let (store, Restored { ledger, catalog, .. }, problem) =
        Database::open(folder.path(), "boot-1").unwrap();
    assert_eq!((problem, catalog.policies().len(), ledger.pods().len()), (None, 1, 1));
    assert_eq!(history(&store, &Filter::default()).len(), 2);

    // Whatever was stored is still there when the records are written again.
    let stored = |table: &str| -> serde_json::Value {
        let text: String = store
            .writer()
            .query_row(&format!("SELECT record FROM {table}"), [], |row| row.get(0))
            .unwrap();
        serde_json::from_str(&text).unwrap()
    };
    let pod = serde_json::to_value(PodRecord::from(ledger.pods().next().unwrap())).unwrap();
    let container =
        serde_json::to_value(ContainerRecord::from(ledger.containers().next().unwrap())).unwrap();
    assert!(
        contains(&pod, &stored("pods")) && contains(&container, &stored("containers")),
        "{pod:#}\n{container:#}"
    );
}

/// Returns every row of the tables that hold state, as JSON.
fn state_rows(database: &Database) -> Vec<(String, serde_json::Value)> {
    let connection = database.writer();
    let sql = "SELECT * FROM pods UNION ALL SELECT * FROM containers UNION ALL SELECT * FROM meta ORDER BY 1";
    let mut query = connection.prepare(sql).unwrap();
    let rows = query.query_map([], |row| <(String, String)>::try_from(row)).unwrap();
    rows.map(Result::unwrap)
        .map(|(key, text)| (key, serde_json::from_str(&text).unwrap()))
        .collect()
}

#[test]
fn every_field_of_format_1_is_read_and_written_back_unchanged() {
    let (old_folder, new_folder) = (folder_with(FORMAT_1_FULL), tempfile::tempdir().unwrap());
    let (old, restored, problem) = Database::open(old_folder.path(), "boot-1").unwrap();
    let Restored { ledger, catalog, cluster, pause } = restored;
    assert_eq!((problem, history(&old, &Filter::default()).len()), (None, 1));

    let (curve, mut ledger) = (ledger.curve(), as_after_restart(&ledger));
    ledger.learn_curve(curve, true);
    for id in ledger.ids() {
        match &id {
            ManagedId::Pod(uid) => _ = ledger.edit_pod(uid),
            ManagedId::Container(id) => _ = ledger.edit_container(id),
        }
    }
    let mut context =
        NodeContext::new(NodeOptions::default(), Node::example_v2().into(), catalog, cluster, None);
    context.set_asked_pause(pause);
    let (new, ..) = Database::open(new_folder.path(), "boot-1").unwrap();
    new.commit(&Batch::of_unsaved(&mut ledger, &mut context)).unwrap();
    assert_eq!(state_rows(&new), state_rows(&old));
}

/// A round trip cannot show that two fields of one type were swapped both ways.
#[test]
fn the_fields_of_format_1_keep_their_meaning() {
    let folder = folder_with(FORMAT_1_FULL);
    let ledger = Database::open(folder.path(), "boot-1").unwrap().1.ledger;
    let (pod, container) = ledger.container_with_pod(&ContainerId::new("c0").unwrap()).unwrap();
    let mebibytes = |value: Option<&Value>| Some(value?.limit()?.amount()? >> 20);
    let high = container.cgroup.known(&File::MemoryHigh.into());
    let known =
        [high.last_verified.as_ref(), high.write_intent.as_deref(), high.tolerated.as_deref()];
    assert_eq!(known.map(mebibytes), [Some(51), Some(41), Some(61)]);
    assert_eq!(high.baseline, Some(Key::from(File::MemoryHigh).default_value()));
    let runtime = &container.runtime;
    let limits = [&runtime.requested, &runtime.replied, &runtime.previously_replied];
    assert_eq!(
        limits.map(|all| mebibytes(all.get(&File::MemoryMax.into()))),
        [Some(130), Some(64), Some(32)]
    );
    assert_eq!((container.dir_deadline.as_secs(), container.changed_at.as_secs()), (220, 95));
    assert_eq!((pod.pauses[&Level::Pod].as_secs(), ledger.curve()), (500, Curve::Quadratic));
    assert_eq!(pod.operators.on(Level::Pod).next().unwrap().key.file, File::PidsMax);
}

#[test]
fn a_failed_commit_releases_its_waiters_and_its_records_go_with_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(Database::open(folder.path(), "boot").unwrap().0);
    let ((mut ledger, ..), mut context) =
        (Ledger::example(), NodeContext::example(Node::example_v2(), &[]));
    let reports = RefCell::new(Vec::new());
    let report = |report| {
        reports.borrow_mut().push(match report {
            CommitReport::Failed { is_first, .. } => {
                if is_first {
                    "failed"
                } else {
                    "failed again"
                }
            }
            CommitReport::Recovered => "recovered",
        })
    };
    ledger.edit_pod(&PodInfo::example().uid);
    store.submit(Batch::of_unsaved(&mut ledger, &mut context));
    for query_only in [true, true, false] {
        store.database().writer().pragma_update(None, "query_only", query_only).unwrap();
        let mut done = Box::pin(store.flush().done());
        assert_eq!((&mut done).now_or_never(), None);
        assert!(store.commit_submitted(report));
        assert_eq!(done.now_or_never(), Some(()));
    }
    assert_eq!(reports.take(), ["failed", "failed again", "recovered"]);
    assert_eq!(Database::open(folder.path(), "boot").unwrap().1.ledger.pods().len(), 1);
    assert_eq!(store.flush().done().now_or_never(), Some(()), "nothing is left to wait for");
}

fn contains(whole: &serde_json::Value, part: &serde_json::Value) -> bool {
    match part {
        serde_json::Value::Object(fields) => {
            fields.iter().all(|(name, value)| contains(&whole[name], value))
        }
        serde_json::Value::Array(items) => {
            items.iter().enumerate().all(|(index, item)| contains(&whole[index], item))
        }
        _ => whole == part,
    }
}

#[test]
fn another_boot_drops_the_pods_and_keeps_the_rest() {
    let folder = folder_with(FORMAT_1);
    let (store, Restored { ledger, catalog, .. }, _) =
        Database::open(folder.path(), "boot-2").unwrap();
    assert_eq!(
        (ledger.ids().len(), catalog.policies().len(), history(&store, &Filter::default()).len()),
        (0, 1, 2)
    );
}

#[test]
fn a_newer_format_is_left_untouched() {
    let folder = folder_with("CREATE TABLE future (x); PRAGMA user_version = 99;");
    let before = fs::read(folder.path().join(FILE_NAME)).unwrap();
    let (store, _, problem) = Database::open(folder.path(), "boot").unwrap();
    append(&store, [warning("web", "in memory")]);
    assert!(problem.unwrap().contains("format 99"));
    assert_eq!(
        (
            history(&store, &Filter::default()).len(),
            fs::read(folder.path().join(FILE_NAME)).unwrap()
        ),
        (1, before)
    );
}

#[test]
fn a_damaged_file_is_kept_beside_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE_NAME), [b'x'; 8192]).unwrap();
    let problem = Database::open(folder.path(), "boot").unwrap().2.unwrap();
    let kept = problem.split(' ').find(|word| word.contains("damaged-")).unwrap();
    assert_eq!(fs::read(kept).unwrap(), [b'x'; 8192]);
    assert_eq!(Database::open(folder.path(), "boot").unwrap().2, None);
}

#[test]
fn the_history_keeps_only_the_newest_events() {
    let folder = tempfile::tempdir().unwrap();
    let (mut store, ..) = Database::open(folder.path(), "boot").unwrap();
    store.history = 500;
    append(&store, (0..507).map(|index| warning("web", &format!("#{index}"))));
    let kept = history(&store, &Filter::default());
    assert!(kept.len() == 500 && kept[0].contains("\"#7\""), "{}", kept[0]);
}

#[test]
fn a_target_is_text_and_never_a_pattern() {
    let folder = tempfile::tempdir().unwrap();
    let (store, ..) = Database::open(folder.path(), "boot").unwrap();
    append(&store, [warning("web", ""), warning("' OR 1=1 --", "")]);
    for (target, count) in [
        ("shop/web", 1),
        ("shop/' OR 1=1 --", 1),
        ("shop/%", 0),
        ("shop/web/app", 0),
        ("ab", 2),
        ("a_", 0),
    ] {
        let filter = Filter { target: Target::parse(target).ok(), ..Filter::default() };
        assert_eq!(history(&store, &filter).len(), count, "{target}");
    }
}
