//! The node guest: a real cluster of one machine, with the agent installed by its chart.

mod boot;
mod cluster;
mod demo;
mod nested;
mod plugin;
mod pod;
mod pod_starts;
mod prometheus;
mod scenarios;
mod stand_ins;
mod twin;

use std::{os::unix::process::CommandExt, panic, process::Command};

use self::boot::{Flavor, Layout};
use crate::heartbeat::{self, Activity, BENCHMARK_LIMIT, NODE_LIMIT};

/// This folder holds the agent's binary, chart and image, and the workload's image.
pub const PAYLOAD: &str = "/payload";

/// The arguments are the node's flavor, the role to run, and that role's arguments.
pub fn run(arguments: &[String]) {
    heartbeat::start();
    let passed = panic::catch_unwind(|| {
        let flavor = Flavor::named(&arguments[0]);
        if !nested::is_inside() {
            boot::prepare_machine(flavor);
            if flavor.layout == Layout::Nested {
                return nested::run_inside(arguments);
            }
        }
        boot::boot(flavor);
        match arguments[1].as_str() {
            "test" => scenarios::run(&arguments[2..]),
            "cgwarden-bench" => {
                let _activity = Activity::begin("the benchmark", BENCHMARK_LIMIT);
                // `KUBECONFIG` connects every agent that the benchmark starts to this cluster.
                let mut bench = Command::new(std::env::current_exe().unwrap());
                bench
                    .arg0("cgwarden-bench")
                    .args(&arguments[2..])
                    .env("KUBECONFIG", "/root/.kube/config");
                cluster::sh("kubectl apply --filename /payload/deploy/chart/crds");
                // Under emulation, the node's own services can keep both CPUs busy.
                cluster::sh("systemctl set-property --runtime guest.service CPUWeight=10000");
                // kubelet watches every cgroup, and the benchmark makes some 17,000 of them.
                cluster::sh("echo 100000 > /proc/sys/fs/inotify/max_user_watches");
                bench.status().unwrap().success()
            }
            "pod-starts" => {
                let _activity = Activity::begin("the benchmark", BENCHMARK_LIMIT);
                pod_starts::run();
                true
            }
            "demo" => {
                let _activity = Activity::begin("the demo", NODE_LIMIT);
                demo::run();
                true
            }
            _ => {
                println!(
                    "kubectl and helm work here, and the chart is in {PAYLOAD}. Leave the shell to power off."
                );
                Command::new("bash").status().is_ok()
            }
        }
    });
    if passed.is_err() {
        cluster::show_logs();
    }
    let has_passed = matches!(passed, Ok(true));
    if nested::is_inside() {
        std::process::exit((!has_passed).into());
    }
    crate::init::power_off(has_passed);
}
