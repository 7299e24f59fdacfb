//! Foreign writes.

use std::process::Command;

use serde_json::json;

use crate::harness::{
    Agent, Cgroup, Files, Hook, MI, Pod, Resources, Runtime, files, is_v2, page_size, until, usual,
    with_memory,
};

super::scenarios! {
    a_foreign_write_is_undone_and_its_writer_named,
    the_kernel_keeps_our_own_and_unmanaged_writes_to_itself,
    inotify_repairs_without_naming_the_writer,
    what_is_equal_in_meaning_is_no_drift,
    either_weight_curve_is_followed needs V2,
    a_persistent_rival_is_slowed_down_and_reported_once,
    an_overflow_is_counted_and_everything_is_repaired,
    a_refused_write_is_retried_until_it_works needs Linux5_15,
    no_repair_takes_a_limit_below_what_is_in_use,
    runtime_values_can_be_reported_only,
}

fn a_foreign_write_is_undone_and_its_writer_named() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", Resources { cpuset_cpus: "0".into(), ..usual() });
    let Files { weight, quota, memory, swap, max, .. } = files();

    // 0 is a wanted value like any other.
    let (service, path) =
        (Cgroup::make(&format!("/system{}.slice/tuned.service", agent.number)), app.path(swap));
    let mut script = Command::new("/bin/sh");
    script
        .arg("-c")
        .arg(format!("read go; /bin/tuner {max} {}; true", path.display()))
        .stdin(std::process::Stdio::piped());
    let mut script = script.spawn().unwrap();
    service.add_process(script.id());
    script.wait().unwrap();
    let event = agent.expect_events("drift", 1).remove(0);
    let wanted = if is_v2() { 0 } else { 64 * MI }.to_string();
    let expected = json!({
        "time": event["time"], "type": "drift", "namespace": "shop", "pod": "web", "container": "app", "uid": event["uid"], "id": app.id,
        "file": swap, "wanted": wanted, "found": max, "action": "repaired", "reason": null,
        "writer": {"pid": event["writer"]["pid"], "comm": "tuner", "uid": 0, "parent": "sh", "parent_pid": script.id(), "cgroup": service.0},
    });
    assert_eq!((event, app.read(swap)), (expected, wanted));

    for (count, (file, value)) in
        (2..).zip([(quota, max), (memory, "33554432"), (weight, "7"), ("cpuset.cpus", "0-1")])
    {
        let before = app.read(file);
        let pid = app.overwrite(file, value);
        let event = agent.expect_events("drift", count).pop().unwrap();
        assert_eq!(
            (&event["file"], &event["writer"]["pid"], app.read(file)),
            (&file.into(), &pid.into(), before)
        );
    }
    assert_eq!(agent.metric("drift_total writer=\"tuner\" action=\"repaired\""), 5);
    assert_eq!(agent.metric("repair_duration_seconds_count"), 5);
    assert_eq!(
        agent.expect_state(&app.id, quota, "enforced").last_drift.unwrap().writer.unwrap(),
        "tuner"
    );
}

fn the_kernel_keeps_our_own_and_unmanaged_writes_to_itself() {
    let agent = Agent::start("--log-level cgwarden=trace");
    let pod = agent.pod("web");
    let mut app = pod.container("app", usual(), Runtime::default());
    Cgroup::make(&app.cgroup.0);
    app.hook(Hook::PostStart);
    app.wait_for_window();

    Cgroup::make(&pod.cgroup.child("unmanaged").0).overwrite(files().quota, 9000);
    app.assert_drift_count(0);
    app.assert_drift_count(1);
    let log = agent.log();
    let seen: Vec<_> = log
        .lines()
        .filter(|line| line.contains("saw a write") && line.contains(files().quota))
        .collect();
    assert!(seen.len() == 2 && seen.iter().all(|line| line.contains("tuner")), "{seen:#?}");
}

fn inotify_repairs_without_naming_the_writer() {
    for confinement in ["without-btf", "without-rights"] {
        let agent = Agent::prepare("");
        let insisting =
            agent.command(Some(confinement)).args(["run", "--observer", "ebpf"]).output().unwrap();
        assert_eq!(insisting.status.code(), Some(1));
        assert!(
            String::from_utf8_lossy(&insisting.stderr).contains("cannot start the eBPF observer")
        );

        agent.launch(Some(confinement));
        agent.expect_event("warning", "eBPF is not available");
        assert_eq!(agent.metric("observer_info backend=\"inotify\""), 1);
        let pod = agent.pod("web");
        let mut app =
            pod.container("app", usual(), Runtime { nests: true, ..Runtime::default() }).started();
        app.assert_drift_count(0);
        app.inner().overwrite(files().memory, 32 * MI);
        assert_eq!(agent.expect_events("drift", 2)[1]["writer"], json!(null));
        assert_eq!(app.inner().read(files().memory), (64 * MI).to_string());

        app.exit();
        agent.expect_metric("gc_total trigger=\"kernel\"", 1);
        pod.cgroup.remove();
        agent.expect_metric("watched_cgroups", 0);
    }
}

fn what_is_equal_in_meaning_is_no_drift() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let odd = Resources {
        cpu_quota: 409_600,
        memory_limit_in_bytes: 20_000_001,
        cpuset_cpus: "1,0,0".into(),
        cpu_period: 100_000,
        ..Resources::default()
    };
    let app = pod.run("app", odd);
    let rounded = 20_000_001 / page_size() * page_size();
    assert_eq!(app.read(files().memory), rounded.to_string());

    app.overwrite(files().memory, rounded + 1);
    app.overwrite("cpuset.cpus", "0-1");
    // Nobody claims these, and the pod's own limits are kubelet's to resize.
    app.overwrite("pids.max", 50);
    app.overwrite(files().weight, 50);
    pod.cgroup.overwrite(files().memory, 512 * MI);
    app.overwrite(files().quota, 410_000);
    app.overwrite("cpuset.cpus", "0");
    agent.expect_event("drift", "cpuset.cpus");
    assert_eq!(
        [app.read(files().quota), app.read("pids.max"), pod.cgroup.read(files().memory)],
        ["410000", "50", "536870912"]
    );

    app.overwrite(files().quota, 420_000);
    app.expect(files().quota, 409_600);
    app.assert_drift_count(2);
}

fn either_weight_curve_is_followed() {
    let quadratic = Runtime {
        weight: |shares| if shares == 2000 { 170 } else { panic!("{shares} shares") },
        ..Runtime::default()
    };
    for (runtime, weight, sibling_weight) in
        [(Runtime::default(), "77", "39"), (quadratic, "170", "100")]
    {
        let agent = Agent::start("");
        let pod = agent.pod("web");
        let mut app =
            pod.container("app", Resources { cpu_shares: 2000, ..usual() }, runtime).started();
        assert_eq!(app.read("cpu.weight"), weight);
        app.overwrite("cpu.weight", 500);
        app.expect("cpu.weight", weight);
        app.assert_drift_count(1);

        // The runtime never writes this one, and the curve is remembered across a restart.
        agent.kill();
        agent.launch(None);
        app.announce_update(&Resources { cpu_shares: 1024, ..Resources::default() });
        app.expect("cpu.weight", sibling_weight);
    }
}

fn a_persistent_rival_is_slowed_down_and_reported_once() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", Resources { cpuset_cpus: "0".into(), ..usual() });
    for _ in 0..13 {
        app.write("cpuset.cpus", "1");
        app.expect("cpuset.cpus", "0");
    }
    let times: Vec<_> = agent
        .expect_events("drift", 13)
        .iter()
        .map(|event| humantime::parse_rfc3339(event["time"].as_str().unwrap()).unwrap())
        .collect();
    for pair in times[9..].windows(2) {
        assert!(pair[1].duration_since(pair[0]).unwrap().as_millis() > 500, "{times:?}");
    }
    assert_eq!(agent.expect_events("contested", 1)[0]["writer"]["comm"], "test");
    agent.expect_state(&app.id, "cpuset.cpus", "contested");
    assert_eq!(agent.metric("settings_unenforced reason=\"contested\""), 1);
    app.assert_drift_count(13);
}

fn an_overflow_is_counted_and_everything_is_repaired() {
    let agent = Agent::start("--event-buffer 8Ki");
    let pods: Vec<_> = (0..20).map(|_| agent.pod("web")).collect();
    let start = |pod: &Pod<'_>| {
        let mut app = pod.container(
            "app",
            Resources { cpuset_cpus: "0".into(), ..usual() },
            Runtime::default(),
        );
        app.make();
        app.hook(Hook::PostStart);
        app.cgroup
    };
    let cgroups: Vec<_> = pods.iter().cycle().take(200).map(start).collect();
    until("all to be enforced", || {
        agent.containers().iter().all(|container| container.state == "enforced")
    });
    let lost = agent.metric("observer_lost_events_total");

    agent.while_frozen(|| {
        for cgroup in &cgroups {
            cgroup.write(files().quota, files().max);
            cgroup.write("cpuset.cpus", "0-1");
        }
    });
    agent.expect_metric("drift_total action=\"repaired\"", 400);
    assert!(
        cgroups.iter().all(
            |cgroup| cgroup.read(files().quota) == "50000" && cgroup.read("cpuset.cpus") == "0"
        )
    );
    // The ring has at least a page. Writes may take three quarters of it, and each of these takes 208 bytes.
    let fitting = page_size().max(8192) * 3 / 4 / 208;
    assert!(agent.metric("observer_lost_events_total backend=\"ebpf\"") - lost >= 400 - fitting);
    agent.expect_event("warning", "kernel events were lost");
    agent.kill();
    cgroups.iter().for_each(Cgroup::remove);
}

fn a_refused_write_is_retried_until_it_works() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", usual());
    // The kernel answers EINVAL to a quota below the burst.
    app.overwrite(files().burst, 40_000);
    agent.set_policy("p", Some("container: {cpu: {limit: 100m}, unified: {pids.max: 88}}"));
    app.expect("pids.max", 88);
    let reason = agent.expect_state(&app.id, files().quota, "refused").reason.unwrap();
    assert!(reason.contains("10000") && reason.contains("Invalid argument"), "{reason}");
    assert_eq!(agent.metric("settings_unenforced reason=\"refused\""), 1);

    app.overwrite(files().burst, 0);
    app.expect(files().quota, 10_000);
    agent.expect_events("enforced", 1);
    assert_eq!(agent.log().matches("Invalid argument").count(), 1);
    assert_eq!(agent.metric("settings_unenforced"), 0);
}

fn no_repair_takes_a_limit_below_what_is_in_use() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", with_memory(32));
    agent.while_frozen(|| {
        app.overwrite(files().swap, files().max);
        app.overwrite(files().memory, files().max);
        app.order("take 48").unwrap();
    });
    let reason = agent.expect_state(&app.id, files().memory, "deferred").reason.unwrap();
    assert!(reason.starts_with("32Mi is below the "), "{reason}");
    assert_eq!(agent.expect_event("drift", files().memory)["action"], "deferred");
    assert_eq!(app.order("ping").unwrap(), "ok");

    app.order("free").unwrap();
    app.expect(files().memory, 32 * MI);
    app.expect(files().swap, if is_v2() { 0 } else { 32 * MI });
    agent.expect_event("enforced", files().memory);
    app.assert_drift_count(2);
}

fn runtime_values_can_be_reported_only() {
    let agent = Agent::start("--runtime-values report");
    agent.set_policy("p", Some("container: {unified: {pids.max: 64}}"));
    let app = agent.pod("web").run("app", usual());
    app.overwrite(files().quota, 70_000);
    app.overwrite("pids.max", 65);
    let actions: Vec<_> =
        agent.expect_events("drift", 2).iter().map(|event| event["action"].clone()).collect();
    assert_eq!(actions, ["reported", "repaired"]);
    assert_eq!([app.read(files().quota), app.read("pids.max")], ["70000", "64"]);
    agent.expect_state(&app.id, files().quota, "audit");
}
