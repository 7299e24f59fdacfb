//! Resizes, which must be neither fought nor counted.

use crate::harness::{Agent, Hook, MI, Resources, Runtime, files, is_v2, usual, with_memory};

super::scenarios! {
    a_percentage_follows_a_resize_and_never_compounds,
    a_blind_resize_is_adopted_beneath_the_policies,
    idle_and_burst_never_get_in_the_runtimes_way needs Linux5_15,
    a_cpuset_update_that_rewrites_everything_changes_only_the_cpuset,
    an_update_that_the_runtime_does_not_write_is_written,
    swap_stays_the_same_amount_through_a_resize,
    a_lower_limit_waits_for_the_workload_unless_forced,
    a_policys_cpuset_is_in_the_reply_to_every_update,
    v1_takes_a_new_period_under_a_tight_parent needs V1,
    v1_replies_stay_inside_the_pods_limits needs V1,
}

fn a_percentage_follows_a_resize_and_never_compounds() {
    let agent = Agent::with_policy(
        "container: {cpu: {limit: 200%}, memory: {max: 50%}, unified: {pids.max: 64}}",
    );
    let mut app = agent.pod("web").run("app", usual());
    let values = |app: &crate::harness::Cgroup| [app.read(files().quota), app.read(files().memory)];
    for cpus in ["0", "1", "0-1"] {
        app.update(&Resources { cpuset_cpus: cpus.into(), ..Resources::default() });
        // A limit above kubelet's is written after the runtime's.
        app.expect(files().quota, 100_000);
        assert_eq!(
            (values(&app), app.read("cpuset.cpus")),
            (["100000".into(), (32 * MI).to_string()], cpus.into())
        );
        agent.kill();
        agent.launch(None);
    }
    app.update(&Resources { cpu_quota: 80_000, ..with_memory(128) });
    app.expect(files().quota, 160_000);
    assert_eq!(values(&app), ["160000".into(), (64 * MI).to_string()]);

    // The proxy still holds our edits, and hands them back in the next update.
    agent.set_policy("p", None);
    app.expect(files().memory, 128 * MI);
    app.update(&Resources { cpuset_cpus: "0".into(), ..Resources::default() });
    assert_eq!(values(&app), ["80000".into(), (128 * MI).to_string()]);
    assert_eq!(app.read("pids.max"), "max");
    app.wait_for_window();
    assert_eq!(values(&app), ["80000".into(), (128 * MI).to_string()]);
    app.assert_drift_count(0);
}

fn a_blind_resize_is_adopted_beneath_the_policies() {
    let agent = Agent::start("");
    let mut app = agent
        .pod("web")
        .container("app", usual(), Runtime { nests: is_v2(), ..Runtime::default() })
        .started();
    agent.set_policy("p", Some("container: {cpu: {limit: 50%}, unified: {pids.max: 64}}"));
    app.expect(files().quota, 25_000);

    app.update_blindly(&Resources { cpu_quota: 80_000, cpu_shares: 1024, ..with_memory(96) });
    app.expect(files().quota, 40_000);
    app.expect("pids.max", 64);
    app.wait_for_window();
    for level in [app.cgroup.clone(), app.inner()] {
        let expected = if is_v2() {
            ["40000", "39", "100663296", "0"]
        } else {
            ["40000", "1024", "100663296", "100663296"]
        };
        assert_eq!(
            [files().quota, files().weight, files().memory, files().swap]
                .map(|file| level.read(file)),
            expected
        );
    }
    assert_eq!(agent.expect_event("change", files().memory)["action"], "adopted");
    app.assert_drift_count(0);
}

fn idle_and_burst_never_get_in_the_runtimes_way() {
    let agent = Agent::with_policy("container: {cpu: {idle: true, burst: 1000%}}");
    let mut app = agent.pod("web").run("app", usual());
    assert_eq!([app.read("cpu.idle"), app.read(files().burst)], ["1", "50000"]);
    assert!(
        agent
            .expect_state(&app.id, files().burst, "ineffective")
            .reason
            .unwrap()
            .contains("clamped to the quota")
    );
    agent.expect_state(&app.id, files().weight, "ineffective");

    // With either one on, the kernel would refuse this to the runtime.
    app.announce_update(&Resources { cpu_quota: 20_000, cpu_shares: 1024, ..Resources::default() });
    app.expect("cpu.idle", 0);
    app.expect(files().burst, 0);
    app.update(&Resources::default());
    app.wait_for_window();
    assert_eq!(
        [app.read("cpu.idle"), app.read(files().burst), app.read(files().quota)],
        ["1", "20000", "20000"]
    );

    agent.set_policy("p", None);
    app.expect(files().weight, if is_v2() { 39 } else { 1024 });
    assert_eq!([app.read("cpu.idle"), app.read(files().burst)], ["0", "0"]);
    app.assert_drift_count(0);
}

fn a_cpuset_update_that_rewrites_everything_changes_only_the_cpuset() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", usual());
    agent.set_policy("p", Some("container: {cpu: {limit: 2}}"));
    app.expect(files().quota, 200_000);

    app.request.container_resources =
        Some(Resources { cpuset_cpus: "1".into(), ..Resources::default() });
    app.hook(Hook::PreUpdate);
    Runtime::default().apply(&app, &Resources { cpuset_cpus: "1".into(), ..usual() });
    app.expect(files().quota, 200_000);
    agent.expect_state(&app.id, "cpuset.cpus", "enforced");
    assert_eq!([app.read("cpuset.cpus"), app.read(files().memory)], ["1", "67108864"]);
    assert!(agent.metric("reapplied_total") > 0);
    agent.assert_no_series("drift_total");
}

fn an_update_that_the_runtime_does_not_write_is_written() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", usual());
    for (quota, memory) in [(80_000, 128), (10_000, 32)] {
        let announced = std::time::Instant::now();
        app.announce_update(&Resources { cpu_quota: quota, ..with_memory(memory) });
        app.expect(files().quota, quota);
        assert!(announced.elapsed().as_secs() >= 2, "the runtime gets its turn first");
        app.expect(files().memory, memory * MI);
    }
    let change = agent.expect_event("change", "134217728");
    assert_eq!(
        [&change["from"], &change["manager"], &change["action"]],
        ["67108864", "runtime", "applied"]
    );
    assert_eq!(agent.events("unenforced").len(), 0);
    agent.assert_no_series("drift_total");
}

fn swap_stays_the_same_amount_through_a_resize() {
    let agent = Agent::start("");
    let sizes = Resources {
        memory_limit_in_bytes: 256 * MI,
        memory_swap_limit_in_bytes: 384 * MI,
        ..Resources::default()
    };
    let mut app = agent.pod("web").run("app", sizes);
    for memory in [320, 512, 64] {
        app.request.container_resources =
            Some(Resources { memory_limit_in_bytes: memory * MI, ..Resources::default() });
        app.hook(Hook::PreUpdate);
        app.expect(files().memory, memory * MI);
        app.expect(files().swap, if is_v2() { 128 * MI } else { (memory + 128) * MI });
    }
    assert_eq!(agent.metric("settings_unenforced reason=\"refused\""), 0);
}

fn a_lower_limit_waits_for_the_workload_unless_forced() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").run("app", usual());
    app.order("take 40").unwrap();
    for (memory, cause) in [("32Mi", "is below the"), ("43Mi", "less than 10% above")] {
        agent.set_policy(
            "p",
            Some(&format!("container: {{memory: {{max: {memory}}}, cpu: {{limit: 200m}}}}")),
        );
        app.expect(files().quota, 20_000);
        let reason = agent.expect_state(&app.id, files().memory, "deferred").reason.unwrap();
        assert!(reason.contains(cause), "{reason}");
    }
    // Nor does a reply make the runtime do it.
    app.update(&Resources { cpuset_cpus: "0".into(), ..Resources::default() });
    assert_eq!(
        (app.read(files().memory), app.order("ping").unwrap()),
        ((64 * MI).to_string(), "ok".into())
    );

    agent.set_policy("p", Some("onShrink: Force, container: {memory: {max: 32Mi}}"));
    if is_v2() {
        assert_eq!(agent.expect_events("oom", 1)[0]["victims"][0]["comm"], "workload");
        assert_eq!(app.order("ping"), None);
    } else {
        // v1 refuses what it cannot reclaim.
        app.workload = None;
    }
    app.expect(files().memory, 32 * MI);
}

fn a_policys_cpuset_is_in_the_reply_to_every_update() {
    let agent = Agent::with_policy("container: {cpuset: {cpus: 1, override: true}}");
    let pod = agent.pod("web");
    let (mut pinned, free) = (
        pod.run("pinned", Resources { cpuset_cpus: "0".into(), ..usual() }),
        pod.run("free", usual()),
    );
    pinned.update(&Resources { cpuset_cpus: "0-1".into(), ..Resources::default() });
    assert_eq!(
        [&pinned.resources().cpuset_cpus, &pinned.read("cpuset.cpus"), &free.read("cpuset.cpus")],
        ["1"; 3]
    );

    agent.set_policy("p", None);
    pinned.expect("cpuset.cpus", "0-1");
    free.expect(if is_v2() { "cpuset.cpus.effective" } else { "cpuset.cpus" }, "0-1");
    free.assert_drift_count(0);
    assert!(agent.explain(&free.id).settings.iter().all(|setting| setting.file != "cpuset.cpus"));
    agent.expect_events("unenforced", 0);
}

fn v1_takes_a_new_period_under_a_tight_parent() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    pod.cgroup.write("cpu.cfs_quota_us", 50_000);
    let containers = [false, true].map(|nests| {
        pod.container("app", usual(), Runtime { nests, ..Runtime::default() }).started()
    });
    for (policy, quota, period) in
        [(Some("container: {cpu: {period: 10ms}}"), 5000, 10_000), (None, 50_000, 100_000)]
    {
        agent.set_policy("p", policy);
        for level in containers.iter().flat_map(|app| [app.cgroup.clone(), app.inner()]) {
            level.expect("cpu.cfs_quota_us", quota);
            level.expect("cpu.cfs_period_us", period);
        }
    }
    containers[0].assert_drift_count(0);
    agent.expect_events("unenforced", 0);
}

fn v1_replies_stay_inside_the_pods_limits() {
    let agent =
        Agent::with_policy("container: {cpu: {limit: 2}, memory: {high: 32Mi, swap: 16Mi}}");
    let pod = agent.pod("web");
    pod.cgroup.write("cpuset.cpus", "0");
    pod.cgroup.write("cpu.cfs_quota_us", 50_000);
    let app = pod.run("app", Resources { cpuset_cpus: "0-1".into(), ..usual() });
    assert_eq!(
        *app.resources(),
        Resources { cpuset_cpus: "0".into(), memory_swap_limit_in_bytes: 80 * MI, ..usual() }
    );
    agent.expect_state(&app.id, "memory.high", "unsupported");
    assert!(
        agent
            .expect_state(&app.id, "cpu.cfs_quota_us", "refused")
            .reason
            .unwrap()
            .contains("under a parent with 50000")
    );

    pod.cgroup.write("cpu.cfs_quota_us", -1);
    app.expect("cpu.cfs_quota_us", 200_000);
}
