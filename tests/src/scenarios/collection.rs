//! The end of containers and pods.

use std::fs;

use aya::maps::{LpmTrie, Map, MapData};

use crate::harness::{Agent, Cgroup, Driver, Hook, Runtime, counter, files, until_eq, usual};

super::scenarios! {
    a_container_ends_with_its_cgroup_and_a_pod_with_its_directory,
    a_failed_stop_ends_nothing,
    churn_leaves_nothing_behind,
    ten_thousand_lifetimes_leave_nothing_behind needs Time,
}

fn a_container_ends_with_its_cgroup_and_a_pod_with_its_directory() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let (mut first, mut second) = (pod.run("app", usual()), pod.run("logs", usual()));
    first.exit();
    agent.expect_metric("gc_total trigger=\"kernel\"", 1);
    // Stop hooks come late, twice, and for an old sandbox.
    first.hook(Hook::PostStop);
    first.hook(Hook::PostStop);
    agent.pod_stopped(pod.request.clone());
    second.assert_drift_count(0);
    assert_eq!(
        (
            agent.metric("containers"),
            agent.metric("gc_total"),
            agent.series("oom_kills_total").len()
        ),
        (1, 1, 2)
    );

    second.exit();
    agent.expect_metric("containers", 0);
    assert!(agent.metric("pods") == 1 && pod.cgroup.exists());
    pod.cgroup.remove();
    agent.expect_metric("pods", 0);
    assert!(agent.metric("watched_cgroups") == 0 && !first.exists());
}

fn a_failed_stop_ends_nothing() {
    let agent = Agent::start("--gc-grace 1s");
    let pod = agent.pod("web");
    let mut app =
        pod.container("app", usual(), Runtime { nests: true, ..Runtime::default() }).started();
    app.hook(Hook::PostStop);
    app.assert_drift_count(0);
    assert_eq!(app.order("ping").unwrap(), "ok");

    app.workload = None;
    app.hook(Hook::PostStop);
    agent.expect_metric("gc_total trigger=\"hook\"", 1);
    assert_eq!(agent.expect_events("leftover", 1)[0]["cgroup"], app.cgroup.0);
    assert!(!app.exists() && pod.cgroup.exists());
}

fn churn_leaves_nothing_behind() {
    churn(50, 2);
}

fn ten_thousand_lifetimes_leave_nothing_behind() {
    churn(1000, 10);
}

/// Half of the containers get no stop hook, and the runtime leaves ten cgroups behind.
fn churn(pods: usize, containers_each: usize) {
    let agent = Agent::start(&format!(
        "--gc-grace 1s --linger 1s --history {}",
        pods * containers_each / 5
    ));
    let database = || fs::metadata(agent.folder.join("state/state.db")).unwrap().len();
    let mut halfway = 0;
    let status = |label| counter(agent.pid(), "status", label);
    // The other scenarios can push some of it out to swap.
    let kibibytes = || status("RssAnon:") + status("VmSwap:");
    assert_eq!(status("THP_enabled:"), 0, "one huge page would look like a leak");
    let descriptors = || {
        let open = fs::read_dir(format!("/proc/{}/fd", agent.pid()))
            .unwrap()
            .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
        open.filter(|target| !target.to_string_lossy().starts_with("socket:")).collect::<Vec<_>>()
    };
    let (open_before, mut warm) = (descriptors(), 0);
    let mut left: Vec<(Cgroup, Cgroup)> = Vec::new();
    for index in 0..pods {
        let pod = agent.unannounced_pod(&format!("job-{index}"), Driver::Cgroupfs);
        agent.pod_starts(pod.request.clone());
        let leaves_one = index % (pods / 10) == 0;
        for number in 0..containers_each {
            let mut app = pod.container(&format!("step-{number}"), usual(), Runtime::default());
            app.hook(Hook::PreCreate);
            app.hook(Hook::PreStart);
            Cgroup::make(&app.cgroup.0);
            app.hook(Hook::PostStart);
            app.expect(files().quota, 50_000);
            if leaves_one && number == 0 {
                left.push((pod.cgroup.clone(), app.cgroup.clone()));
            } else {
                app.exit();
            }
            if number % 2 == 0 {
                app.hook(Hook::PostStop);
            }
        }
        if !leaves_one {
            pod.delete();
        }
        if index == pods / 5 {
            warm = kibibytes();
        }
        if index == pods / 2 {
            halfway = database();
            assert!(map_entries(&agent) > 0);
        }
    }

    agent.expect_metric("leftovers_removed_total", 10);
    for (pod, container) in left {
        assert!(!container.exists());
        pod.remove();
    }
    agent.expect_nothing_tracked();
    until_eq("the series of containers", &0, || agent.series("oom_kills_total").len());
    agent.expect_metric("gc_total", (pods * containers_each).try_into().unwrap());
    // The first count can include a file that a thread was just reading.
    crate::harness::wait_for("no more open files than before", || {
        let open = descriptors();
        if open.len() <= open_before.len() { Ok(()) } else { Err((open_before.clone(), open)) }
    });
    // The directories above the pods are watched for as long as they exist, and so is each root.
    for above in ["/kubepods/burstable", "/kubepods", ""] {
        Cgroup(format!("/node{}{above}", agent.number)).remove();
    }
    let roots = if crate::harness::is_v2() { 1..=1 } else { 6..=7 };
    crate::harness::until("only the roots to be watched", || roots.contains(&map_entries(&agent)));
    assert!(
        database() <= halfway + halfway / 10 + (32 << 10),
        "{halfway} bytes grew to {}",
        database()
    );
    assert!(kibibytes() < warm + 3072, "{warm} KiB grew to {}", kibibytes());
    agent.assert_no_series("drift_total");
}

/// In the kernel's own map of watched cgroups.
fn map_entries(agent: &Agent) -> usize {
    let infos = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid()))
        .unwrap()
        .filter_map(|fd| fs::read_to_string(fd.ok()?.path()).ok());
    let mut maps = infos.filter_map(|info| {
        let id = info.lines().find_map(|line| line.strip_prefix("map_id:\t")?.parse().ok())?;
        MapData::from_id(id).ok()
    });
    let map = Map::LpmTrie(maps.find(|map| map.info().unwrap().name() == b"WATCHED").unwrap());
    LpmTrie::<_, [u64; 2], u8>::try_from(map).unwrap().keys().count()
}
