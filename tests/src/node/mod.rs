//! The node guest: a real cluster of one machine, with the agent installed by its chart.

mod boot;
mod cluster;
mod demo;
mod plugin;
mod pod;
mod prometheus;
mod scenarios;

use std::{os::unix::process::CommandExt, panic, process::Command};

use self::boot::Flavor;

/// What `cargo xtask dist` made, and the workload's image.
pub const PAYLOAD: &str = "/payload";

/// `arguments` are the flavor, the role and the role's own.
pub fn run(arguments: &[String]) {
    let passed = panic::catch_unwind(|| {
        boot::boot(Flavor::named(&arguments[0]));
        match arguments[1].as_str() {
            "test" => scenarios::run(&arguments[2..]),
            "cgwarden-bench" => {
                // Every agent of the benchmark's then has this cluster.
                let mut bench = Command::new(std::env::current_exe().unwrap());
                bench
                    .arg0("cgwarden-bench")
                    .args(&arguments[2..])
                    .env("KUBECONFIG", "/root/.kube/config");
                cluster::sh("kubectl apply --filename /payload/deploy/chart/crds");
                // Under emulation, the node's own services can keep both CPUs busy.
                cluster::sh("systemctl set-property --runtime guest.service CPUWeight=10000");
                bench.status().unwrap().success()
            }
            "demo" => {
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
    crate::init::power_off(matches!(passed, Ok(true)));
}
