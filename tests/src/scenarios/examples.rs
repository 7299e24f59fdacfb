//! Each policy in `deploy/policies` has its effect on a pod that has its label.

use std::{fs, os::unix::fs::symlink, time::Instant};

use crate::harness::{
    Agent, Container, EXAMPLES, MI, Resources, drop_page_cache, until, until_eq, usual, with_memory,
};

super::scenarios! {
    each_example_has_its_effect_on_a_pod_with_its_label needs V2AndSolitude,
}

fn each_example_has_its_effect_on_a_pod_with_its_label() {
    fs::create_dir_all("/var/lib").unwrap();
    symlink("/data", "/var/lib/kubelet").unwrap();
    let agent = Agent::start("--tiers");
    for (count, (name, text)) in (1..).zip(EXAMPLES) {
        fs::write(agent.policy_path(name), text).unwrap();
        agent.expect_events("policy", count);
        let (label, value) = text.split_once("matchLabels:").unwrap().1.split_once(": ").unwrap();
        let mut pod = agent.limited_pod(name, &usual());
        pod.request.labels.insert(label.trim().into(), value.split('"').nth(1).unwrap().into());
        // Kubelet gives a pod no swap unless it is told to, and its cgroup root is usually the real root.
        pod.cgroup.write("memory.swap.max", 0);
        pod.cgroup.parent().parent().parent().write("memory.low", "max");
        let mut app = pod.run("app", usual());
        let lacks_file =
            matches!(name, "cpu-burst" | "idle-batch") && !app.path("cpu.idle").exists();
        let manager = format!("policy/{name}");
        until_eq(name, &true, || {
            let settings = agent.explain(&format!("shop/{name}")).settings;
            let mut ours = settings
                .iter()
                .filter(|one| one.managers.iter().any(|by| *by == manager || by == "boost"));
            ours.clone().count() > 0
                && ours.all(|one| one.state == if lacks_file { "unsupported" } else { "enforced" })
        });
        if !lacks_file {
            check_effect(&agent, name, &mut app);
        }
    }
}

fn check_effect(agent: &Agent, name: &str, app: &mut Container<'_>) {
    match name {
        "swap" => {
            app.order("take 80").unwrap();
            assert!(app.read("memory.swap.current").parse::<i64>().unwrap() > 8 * MI);
        }
        "numa-node-0" => assert_eq!(app.read("cpuset.mems.effective"), "0"),
        "io-cap" => {
            // Only a lower bound: no slow machine can fail it.
            let started = Instant::now();
            app.order("dd if=/dev/nvme1n1 of=/dev/null bs=4M count=100 iflag=direct").unwrap();
            assert!(started.elapsed().as_secs() >= 3);
        }
        "cpu-burst" => until("the container and its pod to use their burst", || {
            app.order("spikes 80").unwrap();
            app.stat("cpu.stat", "nr_bursts") > 0 && app.parent().stat("cpu.stat", "nr_bursts") > 0
        }),
        // The benchmark of the outcomes measures what a neighbour gains from that.
        "idle-batch" => assert_eq!(app.parent().read("cpu.idle"), "1"),
        "keep-cache" => {
            drop_page_cache();
            app.read_file(32).unwrap();
            let (tier, cached) = (app.parent().parent(), app.stat("memory.stat", "file"));
            let size = Resources { cpu_quota: -1, ..with_memory(512) };
            let mut reader = agent.limited_pod("reader", &size).run("app", size.clone());
            tier.parent().write("memory.max", 256 * MI);
            reader.read_file(300).unwrap();
            tier.parent().write("memory.max", "max");
            fs::remove_file(format!("/data/{}", reader.id)).unwrap();
            let kept = app.stat("memory.stat", "file");
            assert!(kept >= cached * 95 / 100, "{kept} of {cached} bytes stay cached");
        }
        "startup-boost" => {
            app.order("work 300").unwrap();
            let throttled = [app.parent(), app.cgroup.clone()]
                .map(|cgroup| cgroup.stat("cpu.stat", "nr_throttled"));
            assert_eq!(throttled, [0, 0]);
        }
        "throttle-before-oom" => {
            app.read_file(100).unwrap();
            assert!(app.stat("memory.events", "high") > 0);
            assert_eq!(app.stat("memory.events", "max"), 0);
        }
        _ => panic!("the effect of {name} is not checked"),
    }
}
