//! The operator's toolkit on a real node.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::{
    harness::{Agent, Driver, MI, Terminal, until, usual, wait_for},
    node::{
        Flavor,
        cluster::{add_policy, cgwarden, get, install, plugin, remove_orphans, sh},
        pod::Pod,
        prometheus::Prometheus,
    },
};

pub fn with_pod_lets_a_pod_use_more_than_its_limit_across_a_restart() {
    let hog = "dd if=/dev/zero of=/dev/null bs=100M count=1";
    // It only takes the memory where its limit allows that, which is after the restart.
    let pod = Pod::run(
        "lifted",
        "lifted",
        &format!("[ $(cat memory.max) = {} ] || {{ {hog}; cat memory.peak; }}", 64 * MI),
    );
    let printed = plugin("set lifted memory.max=160Mi --force-conflicts --with-pod --ttl 1h");
    assert!(printed.contains("default/lifted/app  memory.max  64Mi  160Mi  enforced"), "{printed}");

    sh(&format!("kill -KILL $(cat {})", pod.inner.path("cgroup.procs").display()));
    until("a restart", || {
        let status =
            get("/api/v1/namespaces/default/pods/lifted")["status"]["containerStatuses"][0].clone();
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    assert!(pod.output_of(1)[0].parse::<i64>().unwrap() > 100 * MI);
    assert_eq!(pod.events("oom"), [] as [Value; 0]);

    let examined = plugin("doctor lifted");
    let driver = if Flavor::get().has_systemd_driver { "systemd" } else { "cgroupfs" };
    assert!(
        examined.contains(&format!("{driver}, with pods in"))
            && examined.contains("the CRD and every right are there"),
        "{examined}"
    );
    // Without a session of its own it would take the size and the keys of the serial console.
    let mut command = Command::new("setsid");
    command.args(["/payload/cgwarden", "top", "--sort", "memory"]);
    let mut top = Terminal::run(command, 80, 24);
    top.expect("the lifted limit", |lines| {
        lines.iter().any(|line| line.starts_with("default/lifted/app") && line.contains("/160Mi"))
    });
    top.press("q");
    assert!(top.process.wait().unwrap().success());

    pod.resize("500m", "96Mi");
    pod.scope.parent().expect("memory.max", 96 * MI);
    assert_eq!(pod.events("drift"), [] as [Value; 0]);
}

pub fn every_dashboard_query_has_data() {
    let prometheus = Prometheus::start();
    add_policy("busy", json!({"container": {"memory": {"oomGroup": false}}}));
    let pod = Pod::run("busy", "busy", "dd if=/dev/zero of=/dev/null bs=200M count=1");
    pod.assert_no_drift();

    let dashboard: Value = serde_json::from_slice(
        &fs::read("/payload/deploy/chart/monitoring/dashboard.json").unwrap(),
    )
    .unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() > 10);
    for query in queries {
        let query = query
            .replace("$node", ".*")
            .replace("$__rate_interval", "1m")
            .replace("$__range", "1h");
        wait_for(&query, || prometheus.query(&query));
    }
}

pub fn restore_does_not_wait_for_a_unit_that_systemd_lacks() {
    let agent = Agent::start("--kubernetes off");
    // Its directories are named like units, but made by hand.
    let mut app = agent.unannounced_pod("web", Driver::Systemd).run("app", usual());
    agent.set_policy("p", Some("container: {memory: {max: 48Mi}}"));
    app.expect("memory.max", 48 * MI);
    agent.done("restore");
    assert_eq!(app.read("memory.max"), (64 * MI).to_string());
    agent.expect_metric("connected peer=\"systemd\"", 1);
    app.exit();
}

pub fn the_chart_pauses_and_restores_the_fleet_before_an_uninstall() {
    let files = [
        "cpu.max",
        "cpu.max.burst",
        "memory.high",
        "memory.max",
        "memory.swap.max",
        "hugetlb.2MB.max",
    ];
    add_policy(
        "undone",
        json!({"container": {"cpu": {"burst": "50%"}, "memory": {"high": "75%", "max": "128Mi", "swap": "8Mi"}}}),
    );
    let pod = Pod::run("undone", "undone", "");
    pod.expect(&[("memory.max", &(128 * MI))]);
    install("--set mode=pause");
    pod.inner.write("memory.high", 40 * MI);
    pod.expect_state("memory.high", "paused");
    assert_eq!(pod.inner.read("memory.high"), (40 * MI).to_string());

    install("--set mode=restore");
    assert!(
        cgwarden("restore").starts_with("0 of 0 values"),
        "a ready agent has nothing left to put back"
    );
    sh("helm uninstall cgwarden --namespace kube-system");
    remove_orphans();
    assert!(!std::path::Path::new("/sys/fs/bpf/cgwarden").exists());

    let twin = Pod::run("twin", "undone", "");
    assert_eq!(files.map(|file| pod.inner.read(file)), files.map(|file| twin.inner.read(file)));
    if Flavor::get().has_systemd_driver {
        pod.expect_property(&format!("MemoryMax={}", 64 * MI));
        pod.expect_property("MemoryHigh=infinity");
    }
}
