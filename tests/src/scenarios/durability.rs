//! Nothing that was stored is lost, and no command claims to have stored what it has not.

use std::{fs, io::Write, process::Command};

use crate::harness::{
    Agent, Hook, MI, Resources, Runtime, StateDisk, files, until, until_eq, usual, with_memory,
};

super::scenarios! {
    one_damaged_record_costs_no_other,
    a_stored_policy_that_is_no_longer_valid_stays_in_force,
    the_state_is_read_from_a_read_only_disk,
    a_pause_on_a_full_disk_says_so_and_is_stored_later,
    an_oom_kill_just_before_a_crash_or_a_stop_is_reported_once,
    repeated_drift_is_folded_and_evicts_nothing_important,
    the_value_in_force_is_kept_while_a_claim_waits,
    only_deleting_a_policy_removes_it,
    a_leftover_cgroup_is_removed_after_a_restart,
}

fn one_damaged_record_costs_no_other() {
    let agent = Agent::start("");
    let (damaged, paused) =
        (agent.pod("db").run("app", usual()), agent.pod("web").run("app", usual()));
    agent.done("pause shop/web");
    paused.overwrite(files().quota, 70_000);
    agent.expect_events("drift", 1);
    agent.terminate();
    let window = r#"json('{"kind": "FromTheFuture", "opened": 0, "until": 0}')"#;
    let damage = format!(
        "UPDATE containers SET record = json_set(record, '$.unit.window', {window}) WHERE id = ?"
    );
    assert_eq!(agent.database().execute(&damage, [&damaged.id]), Ok(1));

    agent.launch(None);
    agent.expect_event("warning", &damaged.id);
    assert_eq!((agent.metric("containers"), agent.metric("pauses")), (1, 1));
    assert_eq!((paused.read(files().quota).as_str(), agent.events("drift").len()), ("70000", 1));
}

/// An earlier release took a bare `mode:` for `Enforce`.
fn a_stored_policy_that_is_no_longer_valid_stays_in_force() {
    let agent = Agent::with_policy("mode: Enforce, container: {unified: {pids.max: 64}}");
    let app = agent.pod("web").run("app", usual());
    agent.terminate();
    let edit = r#"UPDATE meta SET value = replace(value, '{"text":"Enforce"}', '"null"') WHERE value LIKE '%"Enforce"%'"#;
    assert_eq!(agent.database().execute(edit, []), Ok(1));
    agent.write_policy("p", "mode: , container: {unified: {pids.max: 64}}");
    app.overwrite("pids.max", 7);

    agent.launch(None);
    agent.expect_event("warning", "spec.mode: has no value");
    assert_eq!((app.read("pids.max").as_str(), agent.metric("policies")), ("64", 1));
}

fn the_state_is_read_from_a_read_only_disk() {
    let agent = Agent::prepare("");
    let disk = StateDisk::mount(&agent);
    agent.launch(None);
    let app = agent.pod("web").run("app", usual());
    agent.done("pause shop/web");
    app.overwrite(files().quota, 70_000);
    agent.expect_events("drift", 1);
    agent.kill();

    disk.set_read_only(true);
    agent.launch(None);
    agent.expect_state(&app.id, files().quota, "paused");
    assert_eq!((app.read(files().quota).as_str(), agent.events("operator").len()), ("70000", 1));
    assert!(agent.refused("set shop/web/app pids.max=50").contains("not stored"));

    disk.set_read_only(false);
    agent.expect_event("warning", "the database works again");
    agent.kill();
    agent.launch(None);
    assert_eq!((agent.metric("pauses"), agent.metric("operator_claims")), (1, 1));
    agent.kill();
}

fn a_pause_on_a_full_disk_says_so_and_is_stored_later() {
    let agent = Agent::prepare("");
    let disk = StateDisk::mount(&agent);
    agent.launch(None);
    let _app = agent.pod("web").run("app", usual());
    disk.fill();
    assert!(agent.refused("pause shop/web").contains("not stored"));
    assert_eq!(agent.metric("pauses"), 1);

    disk.free();
    until("the retry", || agent.log().contains("the database works again"));
    agent.kill();
    agent.launch(None);
    assert_eq!((agent.metric("pauses"), agent.events("operator").len()), (1, 1));
    agent.kill();
}

fn an_oom_kill_just_before_a_crash_or_a_stop_is_reported_once() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", with_memory(16));
    for kills in 1..=4 {
        app.order("hog 32").unwrap();
        if kills < 4 {
            app.hook(Hook::PostStart);
            agent.kill();
        } else {
            agent.terminate();
        }
        agent.launch(None);
        agent.expect_events("oom", kills);
    }
    app.exit();
    agent.expect_events("collected", 1);
    let events = agent.expect_events("oom", 4);
    assert!(events.iter().all(|event| event["count"] == 1), "{events:#?}");
    assert_eq!(events[3]["victims"][0]["comm"], "hog");
}

fn repeated_drift_is_folded_and_evicts_nothing_important() {
    let mut agent = Agent::start("");
    let pod = agent.pod("web");
    let all: Vec<_> = (0..15).map(|_| pod.run("app", usual()).cgroup).collect();
    let round = || {
        for (file, kept) in [
            (files().quota, all[0].read(files().quota)),
            (files().weight, all[0].read(files().weight)),
        ] {
            for cgroup in &all {
                cgroup.write(file, 7000);
            }
            for cgroup in &all {
                cgroup.expect(file, &kept);
            }
        }
    };
    pod.run("hog", with_memory(16)).order("hog 32").unwrap();
    agent.done("pause shop/web/hog");
    (0..10).for_each(|_| round());
    agent.expect_metric("drift_total", 300);
    let counts =
        || agent.events("drift").into_iter().map(|event| event["count"].as_u64().unwrap_or(1));
    until_eq("the drift in the history", &300, || counts().sum::<u64>());
    assert!(counts().count() < 200, "{} events", counts().count());

    agent.terminate();
    agent.flags.push("--history=20".into());
    agent.launch(None);
    round();
    agent.expect_metric("drift_total", 30);
    until("older drift to be dropped", || agent.events("drift").len() <= 20);
    assert_eq!((agent.events("oom").len(), agent.events("operator").len()), (1, 1));
}

fn the_value_in_force_is_kept_while_a_claim_waits() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", usual());
    app.order("take 40").unwrap();
    agent.set_policy("p", Some("container: {memory: {max: 32Mi}}"));
    agent.expect_state(&app.id, files().memory, "deferred");

    agent.while_frozen(|| {
        app.overwrite(files().swap, files().max);
        app.overwrite(files().memory, files().max);
    });
    app.expect(files().memory, 64 * MI);
    let event = agent.expect_event("drift", &format!("\"{}\"", files().memory));
    assert_eq!([&event["action"], &event["writer"]["comm"]], ["repaired", "tuner"]);
    agent.expect_state(&app.id, files().memory, "deferred");
    app.order("free").unwrap();
    app.expect(files().memory, 32 * MI);
}

fn only_deleting_a_policy_removes_it() {
    let agent = Agent::with_policy("container: {unified: {pids.max: 64}}");
    let app = agent.pod("web").run("app", Resources { cpu_quota: 0, ..usual() });
    let (path, folder, away) =
        (agent.policy_path("p"), agent.folder.join("policies"), agent.folder.join("away"));
    let expect_kept = |cause: &str| {
        agent.expect_event("warning", cause);
        assert_eq!((agent.metric("policies"), agent.metric("policy_errors")), (1, 1), "{cause}");
        assert_eq!(agent.events("policy").len(), 1, "{cause}");
    };

    fs::write(&path, "").unwrap();
    expect_kept("is empty");

    // This much of a file is a valid policy of its own.
    let mut slow = fs::File::create(&path).unwrap();
    slow.write_all(Agent::policy_text("p", "").as_bytes()).unwrap();
    expect_kept("still being written");

    let fifo = agent.folder.join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    fs::rename(fifo, &path).unwrap();
    drop(slow);
    expect_kept("not a regular file");
    for checked in [&path, &folder] {
        assert_eq!(agent.cli(&format!("check {}", checked.display())).status.code(), Some(1));
    }

    fs::rename(&folder, &away).unwrap();
    expect_kept("the directory is missing");
    assert_eq!(app.read("pids.max"), "64");

    fs::create_dir(&folder).unwrap();
    app.expect("pids.max", "max");
}

fn a_leftover_cgroup_is_removed_after_a_restart() {
    let agent = Agent::start("--gc-grace 8s");
    let mut app = agent.pod("web").container("app", usual(), Runtime::default()).started();
    app.workload = None;
    app.hook(Hook::PostStop);
    agent.expect_events("collected", 1);
    agent.kill();
    agent.launch(None);
    agent.expect_events("leftover", 1);
    assert!(!app.exists());
}
