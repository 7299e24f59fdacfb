//! The agent beside a stand-in for CRI-O.

use std::fs;

use crate::harness::{
    Agent, Container, CriO, Driver, MI, Resources, files, is_v2, until, usual, with_memory,
};

super::scenarios! {
    a_resize_stays_when_cri_o_forgets_it,
    a_resize_that_neither_side_remembers_stays,
    a_first_install_keeps_a_forgotten_resize,
    a_first_install_keeps_a_containers_cpus_and_lets_them_grow,
    another_plugins_update_is_taken_up_and_outlasts_a_restart,
    the_creations_edit_is_never_taken_for_kubelets needs V2,
    what_the_start_hooks_write_is_adopted,
    page_cache_fails_no_resize,
}

fn start(policy: &str, minor: u32) -> (Agent, CriO) {
    let agent = Agent::prepare("");
    agent.write_policy("p", policy);
    let mut cri_o = CriO::serve(&agent, minor);
    agent.launch(None);
    cri_o.connect(&[]);
    (agent, cri_o)
}

fn larger() -> Resources {
    Resources { cpu_quota: 70_000, ..with_memory(128) }
}

/// Waits until the agent has had CRI's view of the container, and checks both limits at both levels.
#[track_caller]
fn expect_limits(cri_o: &CriO, app: &Container<'_>, quota: i64, mebibytes: i64) {
    // A drift makes the agent ask CRI, and a second query shows that it has taken in the first answer.
    let mut weights = 70..;
    for _ in 0..2 {
        let queries = cri_o.cri.status_queries();
        until("a query", || {
            app.wait_for_window();
            app.overwrite(files().weight, weights.next().unwrap());
            cri_o.cri.status_queries() > queries
        });
    }
    app.wait_for_window();
    for level in [app.cgroup.clone(), app.inner()] {
        level.expect(files().quota, quota);
        level.expect(files().memory, mebibytes * MI);
    }
}

fn a_resize_stays_when_cri_o_forgets_it() {
    for (policy, mebibytes) in [("", 128), ("container: {memory: {max: 50%}}", 64)] {
        let (agent, mut cri_o) = start(policy, 36);
        let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), usual());
        cri_o.update(&mut app, &larger()).unwrap();
        cri_o.restart(&mut app);
        cri_o.connect(&[&app]);
        expect_limits(&cri_o, &app, 70_000, mebibytes);

        // The CPU manager's update names no limit, and its PostUpdate shows the creation's.
        cri_o
            .update(&mut app, &Resources { cpuset_cpus: "0".into(), ..Resources::default() })
            .unwrap();
        agent.terminate();
        agent.launch(None);
        cri_o.connect(&[&app]);
        expect_limits(&cri_o, &app, 70_000, mebibytes);
        agent.set_policy("p", None);
        app.expect(files().memory, 128 * MI);
    }
}

fn a_resize_that_neither_side_remembers_stays() {
    let (agent, mut cri_o) = start("container: {memory: {max: 75%}}", 36);
    let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Cgroupfs), usual());
    agent.terminate();
    cri_o.disconnect();
    cri_o.update(&mut app, &larger()).unwrap();
    cri_o.restart(&mut app);
    agent.launch(None);
    cri_o.connect(&[&app]);
    expect_limits(&cri_o, &app, 70_000, 96);
}

fn a_first_install_keeps_a_forgotten_resize() {
    // Half of the creation's limit is what the resize has left in the file.
    for (policy, mebibytes) in [("", 32), ("container: {memory: {max: 50%}}", 16)] {
        let agent = Agent::prepare("");
        agent.write_policy("p", policy);
        let mut cri_o = CriO::serve(&agent, 36);
        let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), usual());
        cri_o.update(&mut app, &Resources { cpu_quota: 70_000, ..with_memory(32) }).unwrap();
        cri_o.restart(&mut app);
        agent.launch(None);
        cri_o.connect(&[&app]);
        expect_limits(&cri_o, &app, 70_000, mebibytes);
    }
}

fn a_first_install_keeps_a_containers_cpus_and_lets_them_grow() {
    let agent = Agent::prepare("");
    let mut cri_o = CriO::serve(&agent, 36);
    let with_cpus = |cpus: &str| Resources { cpuset_cpus: cpus.into(), ..usual() };
    let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), with_cpus("0"));
    agent.launch(None);
    cri_o.connect(&[&app]);
    expect_limits(&cri_o, &app, 50_000, 64);
    assert_eq!(app.inner().read("cpuset.cpus"), "0");

    cri_o.update(&mut app, &with_cpus("0-1")).unwrap();
    expect_limits(&cri_o, &app, 50_000, 64);
    assert_eq!(app.inner().read("cpuset.cpus"), "0-1");
}

fn another_plugins_update_is_taken_up_and_outlasts_a_restart() {
    let (agent, mut cri_o) = start("", 36);
    let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), usual());
    app.request.container_resources.as_mut().unwrap().cpu_quota = 70_000;
    cri_o.cri.store(&app);
    app.write_update(app.resources());
    agent.expect_event("change", "70000");
    cri_o.restart(&mut app);
    cri_o.connect(&[&app]);
    expect_limits(&cri_o, &app, 70_000, 64);
}

fn the_creations_edit_is_never_taken_for_kubelets() {
    let (agent, mut cri_o) = start("container: {memory: {high: 50%}}", 35);
    let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), usual());
    for mebibytes in [96, 128, 160] {
        cri_o.update(&mut app, &with_memory(mebibytes)).unwrap();
        app.expect("memory.high", mebibytes / 2 * MI);
    }
    assert_eq!(app.resources().unified["memory.high"], (32 * MI).to_string());
    agent.terminate();
    agent.launch(None);
    cri_o.connect(&[&app]);
    expect_limits(&cri_o, &app, 50_000, 160);
    agent.set_policy("p", None);
    app.expect("memory.high", "max");
}

fn what_the_start_hooks_write_is_adopted() {
    let (agent, mut cri_o) = start("", 36);
    let pinned = Resources { cpuset_cpus: "0".into(), cpu_quota: 100_000, ..usual() };
    // The first is `cpu-quota.crio.io: disable`, and the second is `cpu-shared.crio.io`.
    for (count, (quota, cpus)) in [(files().max, "0"), ("200000", "0-1")].into_iter().enumerate() {
        let pod = agent.unannounced_pod("web", Driver::Systemd);
        let app = cri_o.run_with_hook(&pod, pinned.clone(), |app| {
            for level in [app.cgroup.clone(), app.inner()] {
                level.write("cpuset.cpus", cpus);
                level.write(files().quota, quota);
            }
        });
        for level in [app.cgroup.clone(), app.inner()] {
            let found = [level.read(files().quota), level.read("cpuset.cpus")];
            assert_eq!(found, [&quota.replace("-1", "max"), cpus]);
        }
        app.assert_drift_count(count);
        app.wait_for_window();
        app.inner().expect(files().quota, quota.replace("-1", "max"));
    }
}

fn page_cache_fails_no_resize() {
    // The first policy lowers kubelet's new limit to below the usage. The second lets the usage
    // grow past kubelet's limit, which every update repeats.
    for (limit, update, mebibytes) in [("50%", with_memory(48), 24), ("200%", usual(), 128)] {
        let (agent, mut cri_o) = start(&format!("container: {{memory: {{max: {limit}}}}}"), 33);
        let mut app = cri_o.run(&agent.unannounced_pod("web", Driver::Systemd), usual());
        let usage = if is_v2() { "memory.current" } else { "memory.usage_in_bytes" };
        let least: i64 = if limit == "50%" { 24 } else { 64 };
        app.read_file((least + 4).cast_unsigned()).unwrap();
        assert!(app.read(usage).parse::<i64>().unwrap() > least * MI);
        cri_o.update(&mut app, &Resources { cpu_quota: 70_000, ..update }).unwrap();
        expect_limits(&cri_o, &app, 70_000, mebibytes);
        assert_eq!(app.order("ping").unwrap(), "ok");
        fs::remove_file(format!("/data/{}", app.id)).unwrap();
    }
}
