//! The pinned observer, which goes on recording while no agent runs.

use std::fs;

use serde_json::json;

use crate::harness::{Agent, files, is_linux_5_10, usual, with_memory};

super::scenarios! {
    a_write_and_a_kill_during_a_restart_are_named_once,
    the_same_with_kprobes,
    kills_all_through_restarts_are_each_reported_once,
    writes_just_before_a_stop_each_name_their_writer,
    pins_of_another_version_are_replaced,
    restore_and_the_flag_leave_no_pins,
}

fn a_write_and_a_kill_during_a_restart_are_named_once() {
    name_across_restart(&Agent::start(""), true);
}

fn the_same_with_kprobes() {
    let agent = Agent::start("--observer kprobe");
    if is_linux_5_10() {
        agent.expect_event("warning", "kprobes cannot be pinned before Linux 5.15");
    }
    name_across_restart(&agent, !is_linux_5_10());
}

fn name_across_restart(agent: &Agent, has_names: bool) {
    agent.set_policy("p", Some("container: {unified: {pids.max: 512}}"));
    let mut app = agent.pod("web").run("app", with_memory(8));
    for (round, stop) in [Agent::terminate, Agent::kill].into_iter().enumerate() {
        stop(agent);
        app.overwrite("pids.max", 100);
        let pid = app.overwrite("pids.max", 200);
        app.order("hog 16").unwrap();
        agent.launch(None);
        app.expect("pids.max", 512);
        let drift = agent.expect_events("drift", round + 1).remove(round);
        let oom = agent.expect_events("oom", round + 1).remove(round);
        assert_eq!(
            json!([drift["found"], drift["writer"]["pid"], oom["victims"][0]["comm"]]),
            if has_names { json!(["200", pid, "hog"]) } else { json!(["200", null, null]) }
        );
        assert_eq!(
            json!([oom["fatal"], oom["limits"][files().memory], oom["pod_limits"][files().memory]]),
            json!([false, "8388608", files().max])
        );
        assert_eq!(agent.pins().len(), 1);
    }
    // The kernel's own counter has both kills, and the container's end is its last reading.
    app.assert_drift_count(2);
    app.exit();
    agent.expect_events("collected", 1);
    agent.expect_events("oom", 2);
}

fn kills_all_through_restarts_are_each_reported_once() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", with_memory(4));
    let mut workload = app.workload.take().unwrap();
    let kills = std::thread::scope(|scope| {
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let killing = scope.spawn(move || {
            let mut kills = 0;
            while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) && kills < 200 {
                workload.order("hog 8").unwrap();
                kills += 1;
            }
            kills
        });
        for _ in 0..3 {
            agent.terminate();
            agent.launch(None);
        }
        drop(stop);
        killing.join().unwrap()
    });
    app.exit();
    agent.expect_events("collected", 1);
    let events = agent.expect_events("oom", kills);
    let mut pids: Vec<_> = events.iter().map(|event| event["victims"][0]["pid"].as_u64()).collect();
    pids.sort_unstable();
    pids.dedup();
    assert!(pids.len() == kills && !pids.contains(&None), "{events:#?}");
}

fn writes_just_before_a_stop_each_name_their_writer() {
    let agent = Agent::start("");
    agent.set_policy("p", Some("container: {unified: {pids.max: 512}}"));
    let pod = agent.pod("web");
    let containers: Vec<_> =
        (0..20).map(|number| pod.run(&format!("c{number}"), usual())).collect();
    for container in &containers {
        agent.expect_state(&container.id, "pids.max", "enforced");
    }
    // The agent finds the records and the signal at the same moment.
    let mut writers: Vec<u64> = agent.while_frozen(|| {
        let writers = containers.iter().map(|one| one.overwrite("pids.max", 100).into()).collect();
        agent.signal(nix::sys::signal::SIGTERM);
        writers
    });
    agent.terminate();
    agent.launch(None);
    let events = agent.expect_events("drift", containers.len());
    let mut named: Vec<_> =
        events.iter().filter_map(|event| event["writer"]["pid"].as_u64()).collect();
    writers.sort_unstable();
    named.sort_unstable();
    assert_eq!(named, writers);
}

fn pins_of_another_version_are_replaced() {
    let agent = Agent::start("");
    agent.kill();
    let (first, stranger) = (agent.pins().remove(0), agent.pin_dir().join("another-tool"));
    let programs = Agent::programs_pinned_in(&first);
    fs::rename(&first, agent.pin_dir().join("observer-999-1")).unwrap();
    fs::create_dir(&stranger).unwrap();
    // The next restart goes back to another size of the ring.
    agent.launch_with_flags("--event-buffer 64Ki");
    Agent::expect_unloaded(&programs);
    assert!(stranger.exists());
    fs::remove_dir(stranger).unwrap();
    name_across_restart(&agent, true);
}

fn restore_and_the_flag_leave_no_pins() {
    let agent = Agent::start("");
    let programs = Agent::programs_pinned_in(&agent.pins()[0]);
    agent.done("restore");
    assert!(!agent.pin_dir().exists());
    agent.done("resume");
    // The programs stay attached for as long as the agent runs.
    let app = agent.pod("web").run("app", usual());
    let pid = app.overwrite(files().quota, 7000);
    assert_eq!(agent.expect_events("drift", 1)[0]["writer"]["pid"], pid);
    agent.terminate();
    Agent::expect_unloaded(&programs);

    for flag in ["--pin=off", "--observer=inotify", "--mode=restore"] {
        agent.launch(None);
        assert_eq!(agent.pins().len(), 1);
        agent.kill();
        agent.launch_with_flags(flag);
        assert!(!agent.pin_dir().exists(), "{flag}");
        agent.kill();
    }
}
