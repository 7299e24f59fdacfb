//! Finding cgroups under every driver and runtime.

use crate::harness::{
    Agent, Cgroup, Driver, Hook, MI, Resources, Runtime, Workload, files, is_v2, usual, with_memory,
};

super::scenarios! {
    one_hook_adopts_a_container_under_any_name,
    both_of_cruns_levels_are_enforced,
    a_container_outside_its_pod_is_reported_and_left_alone,
    values_are_written_as_the_cgroup_appears,
}

fn one_hook_adopts_a_container_under_any_name() {
    let agent = Agent::start("");
    let mut hooks =
        [Hook::PreStart, Hook::PostStart, Hook::PreUpdate, Hook::PostStop].into_iter().cycle();
    for driver in [Driver::Systemd, Driver::Cgroupfs] {
        for (index, prefixes) in
            [("cri-containerd-", ""), ("crio-", "crio-"), ("docker-", "")].into_iter().enumerate()
        {
            let pod = agent.unannounced_pod("web", driver);
            let mut app = pod.container("app", usual(), Runtime { prefixes, ..Runtime::default() });
            // A full path; none, as after a restart of the proxy; or the last slice, as from Docker.
            let parent = &mut app.request.pod_cgroup_parent;
            match (index, driver) {
                (1, _) => parent.clear(),
                (2, Driver::Systemd) => *parent = parent.rsplit('/').next().unwrap().into(),
                _ => {}
            }
            let monitor =
                Cgroup::make(&pod.cgroup.child(&format!("crio-conmon-{}.scope", app.id)).0);
            Cgroup::make(&app.cgroup.0);
            app.spawn();
            app.hook(hooks.next().unwrap());

            app.expect(files().memory, 64 * MI);
            assert_eq!(agent.explain(&app.id).containers[0].cgroup.as_ref(), Some(&app.cgroup.0));
            assert_eq!(monitor.read(files().memory), "max");
        }
    }
    assert_eq!(agent.metric("late_containers_total"), 5);
    agent.assert_no_series("drift_total");
}

fn both_of_cruns_levels_are_enforced() {
    let agent = Agent::start("");
    let crun = Runtime { prefixes: ("crio-", "crio-"), nests: true, ..Runtime::default() };
    let mut app = agent.pod("web").container("app", Resources { cpu_quota: -1, ..usual() }, crun);
    app.make();
    app.write(files().quota, 1000);
    app.spawn();
    app.hook(Hook::PostStart);
    app.wait_for_window();
    assert_eq!([app.read(files().quota), app.inner().read(files().quota)], ["max"; 2]);

    app.inner().overwrite(files().memory, 32 * MI);
    app.inner().expect(files().memory, 64 * MI);
    agent.expect_events("drift", 1);

    // Down and up again, which on v1 needs the two levels written in the right order.
    for (policy, quota, cpus, memory) in
        [("300m", 30_000, "1", 48), ("100m", 10_000, "0", 32), ("2", 200_000, "0-1", 96)]
    {
        agent.set_policy("p", Some(&format!("container: {{cpu: {{limit: {policy}}}, cpuset: {{cpus: {cpus}}}, memory: {{max: {memory}Mi}}}}")));
        for level in [app.cgroup.clone(), app.inner()] {
            level.expect(files().quota, quota);
            level.expect("cpuset.cpus", cpus);
            level.expect(files().memory, memory * MI);
        }
    }
    app.assert_drift_count(1);
    agent.expect_events("unenforced", 0);
}

fn a_container_outside_its_pod_is_reported_and_left_alone() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let mut app = pod.container("app", with_memory(32), Runtime::default());
    let slice = pod.cgroup.0.rsplit('/').next().unwrap();
    let stray = Cgroup::make(&format!(
        "/system.slice/containerd.service/{slice}:cri-containerd:{}",
        app.id
    ));
    app.hook(Hook::PostStart);

    let reason = agent.expect_state(&app.id, files().memory, "unresolved").reason.unwrap();
    assert!(reason.contains(&stray.0) && reason.contains("do not cover it"), "{reason}");
    agent.expect_event("warning", "same cgroup driver");
    assert_eq!([stray.read(files().memory), stray.parent().read(files().memory)], ["max"; 2]);
    assert!(!app.exists());

    // Its directory has the longest name that there is, and that ends in its id.
    stray.write(files().memory, 8 * MI);
    stray.write(files().swap, if is_v2() { 0 } else { 8 * MI });
    assert_eq!(Workload::spawn(&stray, 0).order("take 64"), None);
    assert_eq!(agent.expect_event("oom", "workload")["container"], "app");
}

fn values_are_written_as_the_cgroup_appears() {
    let agent = Agent::with_policy("container: {hugetlb: {2MB: 4Mi}, unified: {pids.max: 64}}");
    let mut app = agent.pod("web").container("app", usual(), Runtime::default());
    app.hook(Hook::PreCreate);
    assert_eq!(app.resources().unified.contains_key("pids.max"), is_v2());
    app.hook(Hook::PreStart);
    app.make();
    app.expect(files().huge, 4 * MI);
    app.expect("pids.max", 64);
    assert_eq!(agent.containers()[0].state, "starting");

    app.hook(Hook::PostStart);
    app.wait_for_window();
    assert_eq!(agent.containers()[0].state, "enforced");
    app.assert_drift_count(0);
}
