//! Many OOM kills of every kind, and more writes than inotify can queue.

use std::{collections::BTreeMap, fs};

use fastrand::Rng;

use crate::harness::{
    Agent, Cgroup, Container, Driver, Flood, Hook, MI, Resources, Runtime, Tunable, Workload,
    files, is_v2, usual, with_memory,
};

super::scenarios! {
    ten_oom_kills_are_each_counted_once,
    two_hundred_oom_kills_are_each_counted_once needs TimeAndSolitude,
    an_inotify_overflow_is_counted_and_everything_is_repaired needs Solitude,
    forty_kills_around_an_overflow_are_all_counted,
    kills_beside_a_write_flood_are_all_counted needs TimeAndSolitude,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Single,
    Group,
    PodLimit,
    RemovedAtOnce,
    NodeWide,
}

/// Without the node-wide kind, which would hit other scenarios and has one of its own.
fn ten_oom_kills_are_each_counted_once() {
    kill(10, &[Kind::Single, Kind::Group, Kind::PodLimit, Kind::RemovedAtOnce]);
}

fn two_hundred_oom_kills_are_each_counted_once() {
    // It leaves so little that the node soon runs out.
    let ballast = Cgroup::make("/ballast");
    ballast.write(files().swap, if is_v2() { "0" } else { "-1" });
    let mut holder = Workload::spawn(&ballast, -1000);
    let free = fs::read_to_string("/proc/meminfo").unwrap();
    let free: u32 = free
        .lines()
        .find_map(|line| {
            line.strip_prefix("MemAvailable:")?.split_whitespace().next()?.parse().ok()
        })
        .unwrap();
    holder.order(&format!("take {}", (free >> 10) - 150)).unwrap();
    kill(200, &[Kind::Single, Kind::Group, Kind::PodLimit, Kind::RemovedAtOnce, Kind::NodeWide]);
}

fn kill(times: usize, kinds: &[Kind]) {
    // The first container's series has to outlast the run.
    let (agent, mut random) = (Agent::start("--linger 2h"), Rng::with_seed(3));
    let mut kinds: Vec<_> =
        kinds.iter().filter(|kind| is_v2() || **kind != Kind::Group).cycle().take(times).collect();
    random.shuffle(&mut kinds);
    let mut expected = BTreeMap::new();
    for (number, kind) in kinds.into_iter().enumerate() {
        let pod = agent.unannounced_pod(&format!("job-{number}"), Driver::Cgroupfs);
        let unlimited =
            Resources { oom_score_adj: 1000, unified: usual().unified, ..Resources::default() };
        let (resources, limit) = match kind {
            Kind::PodLimit => (unlimited, "pod"),
            Kind::NodeWide => (unlimited, "node"),
            _ => (with_memory(8), "container"),
        };
        let mut app = pod.container("app", resources, Runtime::default()).started();
        if *kind == Kind::PodLimit {
            pod.cgroup.write(files().memory, 8 * MI);
            pod.cgroup.write(files().swap, if is_v2() { 0 } else { 8 * MI });
        }
        let others: Vec<_> =
            (*kind == Kind::Group).then(|| Workload::spawn(&app, 0)).into_iter().collect();
        if *kind == Kind::Group {
            app.write("memory.oom.group", 1);
        }
        let mut victims: Vec<_> =
            app.workload.iter().chain(&others).map(|process| u64::from(process.pid())).collect();
        victims.sort_unstable();
        let _decoys = (*kind == Kind::NodeWide).then(Workload::decoys);
        let die = |app: &mut Container<'_>| assert_eq!(app.order("take 400"), None);
        if *kind == Kind::RemovedAtOnce {
            agent.while_frozen(|| {
                die(&mut app);
                app.exit();
            });
        } else {
            die(&mut app);
            drop(others);
            app.workload = None;
            if random.bool() {
                app.hook(Hook::PostStop);
            }
            app.exit();
        }
        expected.insert(app.id.clone(), (victims, limit.to_owned()));
        pod.delete();
    }
    agent.expect_nothing_tracked();
    let found = agent.expect_events("oom", times).into_iter().map(|event| {
        let mut victims: Vec<_> = event["victims"]
            .as_array()
            .unwrap()
            .iter()
            .map(|victim| victim["pid"].as_u64().unwrap())
            .collect();
        victims.sort_unstable();
        (
            event["id"].as_str().unwrap().to_owned(),
            (victims, event["limit"].as_str().unwrap().to_owned()),
        )
    });
    assert_eq!(found.collect::<BTreeMap<_, _>>(), expected);
    agent.expect_metric(
        "oom_kills_total",
        expected.values().map(|(victims, _)| victims.len()).sum::<usize>().try_into().unwrap(),
    );
}

fn an_inotify_overflow_is_counted_and_everything_is_repaired() {
    let short_queue = Tunable::set("/proc/sys/fs/inotify/max_queued_events", "16");
    let agent = Agent::start("--observer inotify");
    drop(short_queue);
    let pod = agent.pod("web");
    let apps: Vec<_> = (0..12).map(|number| pod.run(&format!("app-{number}"), usual())).collect();
    let lost = agent.metric("observer_lost_events_total");
    agent.while_frozen(|| {
        for (app, (file, value)) in apps.iter().flat_map(|app| {
            [(files().quota, 7000), (files().memory, 32 * MI)].map(|write| (app, write))
        }) {
            app.write(file, value);
        }
    });
    agent.expect_metric("drift_total action=\"repaired\"", 24);
    assert!(apps.iter().all(|app| app.read(files().quota) == "50000"));
    assert!(agent.metric("observer_lost_events_total backend=\"inotify\"") > lost);
}

/// Checks the count in the metric and in the history, after the container has ended.
fn assert_kill_count(agent: &Agent, mut app: Container<'_>, kills: i64) {
    agent.expect_metric("oom_kills_total", kills);
    app.exit();
    agent.expect_events("collected", 1);
    let counts = agent.events("oom").into_iter().map(|event| event["count"].as_i64().unwrap());
    assert_eq!([counts.sum(), agent.metric("oom_kills_total")], [kills; 2]);
}

fn forty_kills_around_an_overflow_are_all_counted() {
    let agent = Agent::start("--event-buffer 8Ki");
    let mut app = agent.pod("web").run("app", with_memory(4));
    let kill =
        |app: &mut Container<'_>, times| (0..times).for_each(|_| drop(app.order("hog 8").unwrap()));
    kill(&mut app, 10);
    agent.while_frozen(|| {
        (0..20).for_each(|_| app.write(files().quota, 50_000));
        kill(&mut app, 20);
    });
    kill(&mut app, 10);
    assert_kill_count(&agent, app, 40);
    assert!(agent.metric("observer_lost_events_total") > 0);
}

fn kills_beside_a_write_flood_are_all_counted() {
    let agent = Agent::start("--event-buffer 8Ki");
    let flooded = agent.pod("db").run("app", usual()).cgroup;
    let mut app = agent.pod("web").run("app", with_memory(4));
    let flood = Flood::start(1, move || flooded.write(files().quota, 7000));
    for _ in 0..160 {
        app.order("hog 8").unwrap();
    }
    drop(flood);
    assert_kill_count(&agent, app, 160);
}
