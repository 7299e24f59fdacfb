use std::collections::BTreeSet;

use cgwarden_model::policy::{Catalog, Kind};
use proptest::prelude::*;

use super::*;

/// A test key consists of a namespace and a number.
type Key = (&'static str, u32);
const MS: Duration = Duration::from_millis(1);

struct Case {
    queue: Queue<Key, Option<Class>>,
    now: Time,
}

impl Case {
    fn new(documents: &[(Kind, &str, &str)]) -> Self {
        Self { queue: Queue::new(Flows::new(&Catalog::example(documents)).0), now: Time::ZERO }
    }

    fn enqueue(&mut self, key: Key, class: Class) {
        let work = self.queue.enqueue(&key);
        *work = Some(work.map_or(class, |known| known.min(class)));
        self.sort();
    }

    fn postpone(&mut self, key: Key) {
        self.queue.postpone(&key, self.now).get_or_insert(Class::Repair);
        self.sort();
    }

    fn sort(&mut self) {
        let describe = |key: &Key, class: &Option<Class>| Request {
            class: class.unwrap(),
            verb: "update",
            namespace: Some(key.0),
            service_account: Some("default"),
        };
        self.queue.sort(describe, self.now);
    }

    /// Runs the next work as a single worker would, and returns its key.
    fn work(&mut self, took: impl Fn(Key) -> Duration) -> Option<Key> {
        let (key, _) = self.queue.take()?;
        self.now += took(key);
        self.queue.done(&key, self.now);
        self.sort();
        Some(key)
    }

    fn order(&mut self) -> Vec<Key> {
        std::iter::from_fn(|| self.work(|_| MS)).collect()
    }

    fn tally(&self, name: &str) -> Tally {
        self.queue.tallies().into_iter().find(|tally| &*tally.name == name).unwrap()
    }

    fn command(&mut self) -> oneshot::Receiver<Result<Seat, Rejection>> {
        let (sender, receiver) = oneshot::channel();
        self.queue.command("list", None, sender, self.now);
        self.sort();
        receiver
    }
}

fn limited(shares: u32, rest: &str) -> String {
    format!("type: Limited, limited: {{nominalConcurrencyShares: {shares}, {rest}}}")
}

fn schema(level: &str, precedence: u32, namespace: &str) -> String {
    format!(
        "priorityLevelConfiguration: {{name: {level}}}, matchingPrecedence: {precedence}, rules: [{{subjects: [{{kind: Group, group: {{name: '*'}}}}],
         resourceRules: [{{verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['{namespace}']}}]}}]"
    )
}

#[test]
fn the_built_in_levels_have_their_seats() {
    let seats: Vec<_> = Case::new(&[])
        .queue
        .tallies()
        .iter()
        .map(|tally| format!("{} {}", tally.name, tally.seats))
        .collect();
    assert_eq!(seats, ["admin 5", "repair 3", "rollout 2", "catch-all 1"]);
}

#[test]
fn a_quiet_namespace_does_not_wait_behind_a_flood_but_in_one_queue_it_does() {
    let fifo = limited(
        30,
        "limitResponse: {type: Queue, queuing: {queues: 1, handSize: 1, queueLengthLimit: 500}}",
    );
    for (documents, places) in
        [(&[][..], 3..12), (&[(Kind::Level, "repair", fifo.as_str())], 100..101)]
    {
        let mut case = Case::new(documents);
        (0..100).for_each(|number| case.enqueue(("loud", number), Class::Repair));
        case.enqueue(("quiet", 0), Class::Repair);
        let place = case.order().iter().position(|key| key.0 == "quiet").unwrap();
        assert!(places.contains(&place), "{place}");
    }
}

#[test]
fn flows_get_the_same_time_and_not_the_same_number_of_turns() {
    let one_each = limited(
        1,
        "limitResponse: {type: Queue, queuing: {queues: 64, handSize: 1, queueLengthLimit: 500}}",
    );
    let mut case = Case::new(&[(Kind::Level, "repair", &one_each)]);
    for key in (0..400).flat_map(|number| [("slow", number), ("fast", number)]) {
        case.enqueue(key, Class::Repair);
    }
    let turns: Vec<_> = (0..330)
        .filter_map(|_| case.work(|key| if key.0 == "slow" { MS * 10 } else { MS }))
        .collect();
    let slow = turns.iter().filter(|key| key.0 == "slow").count();
    assert!((28..34).contains(&slow), "{slow}");
}

#[test]
fn a_hook_or_a_repair_takes_its_key_out_of_a_rollouts_queue() {
    let mut case = Case::new(&[]);
    (0..50).for_each(|number| case.enqueue(("shop", number), Class::Rollout));
    case.enqueue(("shop", 48), Class::Repair);
    case.enqueue(("shop", 49), Class::Hook);
    let order: Vec<_> = case.order().iter().map(|key| key.1).collect();
    assert_eq!((&order[..4], order.len()), (&[49, 0, 1, 48][..], 50));
}

#[test]
fn postponed_work_goes_last_unless_more_comes_for_its_key_or_its_time_is_up() {
    let (quiet, slow) = (("quiet", 0), MAX_POSTPONEMENT / 50);
    for (is_enqueued, took, places) in
        [(false, MS, 100..101), (true, MS, 3..12), (false, slow, 50..62)]
    {
        let mut case = Case::new(&[]);
        (0..100).for_each(|number| case.enqueue(("loud", number), Class::Repair));
        case.postpone(quiet);
        if is_enqueued {
            case.enqueue(quiet, Class::Repair);
        }
        let order: Vec<_> = std::iter::from_fn(|| case.work(|_| took)).collect();
        let place = order.iter().position(|key| *key == quiet).unwrap();
        assert!(places.contains(&place) && order.len() == 101, "{place}");
    }
}

#[test]
fn work_that_waits_already_is_not_postponed() {
    let mut case = Case::new(&[]);
    (0..100).for_each(|number| case.enqueue(("loud", number), Class::Repair));
    case.enqueue(("quiet", 0), Class::Repair);
    case.postpone(("quiet", 0));
    assert!(case.order()[..12].contains(&("quiet", 0)));
}

#[test]
fn the_lowest_precedence_wins_then_the_name_and_a_dangling_schema_is_skipped() {
    let (first, tied, late, dangling) = (
        schema("exempt", 5, "a"),
        schema("rollout", 5, "*"),
        schema("repair", 6, "*"),
        schema("gone", 2, "*"),
    );
    let documents = [
        (Kind::Schema, "m", &*first),
        (Kind::Schema, "n", &*tied),
        (Kind::Schema, "a", &*late),
        (Kind::Schema, "d", &*dangling),
    ];
    assert_eq!(
        Flows::new(&Catalog::example(&documents)).1,
        ["FlowSchema d is skipped, because there is no PriorityLevelConfiguration gone"]
    );
    let mut case = Case::new(&documents);
    for key in (0..20).flat_map(|number| [("a", number), ("b", number)]) {
        case.enqueue(key, Class::Repair);
    }
    let _seat = case.command();
    assert_eq!(
        ["exempt", "rollout", "repair", "catch-all"].map(|name| case.tally(name).running),
        [20, 4, 0, 1]
    );
}

#[test]
fn a_command_is_rejected_for_each_of_the_three_reasons() {
    let mut case =
        Case::new(&[(Kind::Level, "admin", &limited(1, "limitResponse: {type: Reject}"))]);
    let _seat = case.command();
    assert_eq!(case.command().try_recv().unwrap().unwrap_err(), Rejection::ConcurrencyLimit);

    let short = limited(
        1,
        "limitResponse: {type: Queue, queuing: {queues: 1, handSize: 1, queueLengthLimit: 2}}",
    );
    let mut case = Case::new(&[(Kind::Level, "admin", &short)]);
    let [mut first, mut second, mut third, mut fourth] = [(); 4].map(|()| case.command());
    assert_eq!(fourth.try_recv().unwrap().unwrap_err(), Rejection::QueueFull);
    case.queue.finish(first.try_recv().unwrap().unwrap(), case.now);
    case.sort();
    assert!(second.try_recv().unwrap().is_ok() && third.try_recv().is_err());
    assert_eq!(case.queue.retry(MS), Some(Duration::from_secs(15)));
    case.queue.retry(Duration::from_secs(15));
    case.sort();
    assert_eq!(
        (third.try_recv().unwrap().unwrap_err(), case.tally("admin").rejected),
        (Rejection::TimeOut, [0, 1, 1])
    );
}

#[test]
fn a_retry_does_not_go_through_a_whole_backlog() {
    let mut case = Case::new(&[]);
    (0..3000).for_each(|number| case.enqueue(("shop", number), Class::Rollout));
    let before = case.tally("rollout").rejected[1];
    let (mut done, mut retries) = (0, 0);
    while done < 3000 {
        done += case.order().len();
        case.queue.retry(case.now);
        case.sort();
        retries += 1;
    }
    assert!(retries == 8 && case.tally("rollout").rejected[1] - before < 8);
}

#[test]
fn a_level_borrows_what_others_lend_up_to_its_limit() {
    let queue = "limitResponse: {type: Queue, queuing: {}}";
    for (limit, running) in [("", 6), ("borrowingLimitPercent: 33,", 4)] {
        let (lender, borrower) = (
            limited(45, &format!("lendablePercent: 60, {queue}")),
            limited(30, &format!("{limit} {queue}")),
        );
        let mut case =
            Case::new(&[(Kind::Level, "admin", &lender), (Kind::Level, "repair", &borrower)]);
        (0..20).for_each(|number| case.enqueue(("shop", number), Class::Repair));
        assert_eq!(case.tally("repair").running, running);
    }
}

proptest! {
    #[test]
    fn whatever_is_marked_is_done_even_if_postponed_rejected_or_reconfigured(steps in prop::collection::vec((0..8_u8, 0..12_u32), 0..200)) {
        let (reject, short) = (limited(1, "limitResponse: {type: Reject}"), limited(1, "limitResponse: {type: Queue, queuing: {queues: 2, handSize: 1, queueLengthLimit: 2}}"));
        let mut case = Case::new(&[(Kind::Level, "repair", &reject), (Kind::Level, "rollout", &short)]);
        let (mut dirty, mut running) = (BTreeSet::new(), Vec::new());
        for (step, number) in steps {
            let key = (["a", "b"][number as usize % 2], number);
            match step {
                0..3 => {
                    case.enqueue(key, [Class::Hook, Class::Repair, Class::Rollout][usize::from(step)]);
                    dirty.insert(key);
                }
                3 => running.extend(case.queue.take().map(|(key, _)| key).inspect(|key| assert!(dirty.remove(key) && !running.contains(key)))),
                4 => running.pop().into_iter().for_each(|key| case.queue.done(&key, case.now)),
                5 => {
                    case.postpone(key);
                    dirty.insert(key);
                }
                6 => case.queue.take_next_work(&key).into_iter().for_each(|_| assert!(dirty.remove(&key) && running.contains(&key))),
                _ if number == 0 => case.queue.configure(Flows::new(&Catalog::example(&[(Kind::Level, "repair", &short)])).0, case.now),
                _ => _ = case.queue.retry(case.now),
            }
            case.sort();
        }
        for key in running {
            case.queue.done(&key, case.now);
        }
        for _ in 0..=24 {
            case.queue.retry(case.now);
            case.sort();
            case.order().iter().for_each(|key| assert!(dirty.remove(key)));
        }
        prop_assert!(dirty.is_empty() && case.queue.tallies().iter().all(|tally| tally.running + tally.waiting == 0));
    }
}
