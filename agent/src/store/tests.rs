use cgwarden_model::{
    event::{Detail, Event},
    identity::{ContainerId, Name, Target},
};

use super::*;

/// A dump of a database that an agent wrote. It must never change.
const FORMAT_1: &str = include_str!("../../../tests/fixtures/state/format-1.sql");

fn warning(pod: &str, message: &str) -> Event {
    let name = Name {
        namespace: Some("shop".into()),
        pod: Some(pod.into()),
        id: ContainerId::new("abc").ok(),
        ..Name::default()
    };
    Event::new(name, Detail::Warning { message: message.into() })
}

fn append(store: &Store, events: impl IntoIterator<Item = Event>) {
    let mut batch = Batch::default();
    batch.events.extend(events);
    store.writer().commit(&batch).unwrap();
}

fn history(store: &Store, filter: &Filter) -> Vec<String> {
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
        Store::open(folder.path(), "boot-1").unwrap();
    assert_eq!((problem, catalog.policies().len(), ledger.pods().len()), (None, 1, 1));
    assert_eq!(history(&store, &Filter::default()).len(), 2);

    // Whatever was stored is still there when the records are written again.
    let stored = |table: &str| -> serde_json::Value {
        let text: String = store
            .reader()
            .query_row(&format!("SELECT record FROM {table}"), [], |row| row.get(0))
            .unwrap();
        serde_json::from_str(&text).unwrap()
    };
    let pod = serde_json::to_value(ledger.pods().next()).unwrap();
    let container = serde_json::to_value(ledger.containers().next()).unwrap();
    assert!(
        contains(&pod, &stored("pods")) && contains(&container, &stored("containers")),
        "{pod:#}\n{container:#}"
    );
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
        Store::open(folder.path(), "boot-2").unwrap();
    assert_eq!(
        (
            ledger.unit_ids().len(),
            catalog.policies().len(),
            history(&store, &Filter::default()).len()
        ),
        (0, 1, 2)
    );
}

#[test]
fn a_newer_format_is_left_untouched() {
    let folder = folder_with("CREATE TABLE future (x); PRAGMA user_version = 99;");
    let before = fs::read(folder.path().join(FILE_NAME)).unwrap();
    let (store, _, problem) = Store::open(folder.path(), "boot").unwrap();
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
    let problem = Store::open(folder.path(), "boot").unwrap().2.unwrap();
    let kept = problem.split(' ').find(|word| word.contains("damaged-")).unwrap();
    assert_eq!(fs::read(kept).unwrap(), [b'x'; 8192]);
    assert_eq!(Store::open(folder.path(), "boot").unwrap().2, None);
}

#[test]
fn the_history_keeps_only_the_newest_events() {
    let folder = tempfile::tempdir().unwrap();
    let (mut store, ..) = Store::open(folder.path(), "boot").unwrap();
    store.history = 500;
    append(&store, (0..507).map(|index| warning("web", &format!("#{index}"))));
    let kept = history(&store, &Filter::default());
    assert!(kept.len() == 500 && kept[0].contains("\"#7\""), "{}", kept[0]);
}

#[test]
fn a_target_is_text_and_never_a_pattern() {
    let folder = tempfile::tempdir().unwrap();
    let (store, ..) = Store::open(folder.path(), "boot").unwrap();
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
