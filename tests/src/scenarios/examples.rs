//! Each policy in `deploy/policies` is enforced on a pod that has its label. The benchmark of the
//! outcomes measures those that are about speed.

use std::{fs, os::unix::fs::symlink};

use crate::harness::{Agent, Container, MI, device_number, until_eq, usual};

super::scenarios! {
    each_example_is_enforced_on_a_pod_with_its_label needs V2,
}

macro_rules! examples {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../deploy/policies/", $name, ".yaml")))),*] };
}

const EXAMPLES: [(&str, &str); 8] = examples![
    "cpu-burst",
    "idle-batch",
    "io-cap",
    "keep-cache",
    "numa-node-0",
    "startup-boost",
    "swap",
    "throttle-before-oom"
];

fn each_example_is_enforced_on_a_pod_with_its_label() {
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
        check_effect(name, &mut app);
    }
}

fn check_effect(name: &str, app: &mut Container<'_>) {
    match name {
        "swap" => {
            app.order("take 80").unwrap();
            assert!(app.read("memory.swap.current").parse::<i64>().unwrap() > 8 * MI);
        }
        "numa-node-0" => assert_eq!(app.read("cpuset.mems.effective"), "0"),
        "io-cap" => {
            let limits = format!(
                "{} rbps={} wbps={} riops=max wiops=2000",
                device_number("nvme1n1"),
                100 * MI,
                50 * MI
            );
            assert_eq!(app.parent().read("io.max"), limits);
        }
        _ => assert_eq!(app.order("ping").unwrap(), "ok"),
    }
}
