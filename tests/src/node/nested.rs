//! Runs the node inside a container, as kind does: with its own cgroup, pid and mount namespaces, and
//! with a systemd that has no D-Bus.

use std::{fs, path::Path, process::Command};

use super::cluster::try_sh;
use crate::harness::{until, wait_for};

const CGROUP: &str = "/sys/fs/cgroup/docker/node";
const CONTROLLERS: &str = "+cpu +cpuset +memory +hugetlb +io +pids";

/// The container's first process runs this, once it is in its namespaces.
const ENTRYPOINT: &str = "
    umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mount -t tmpfs tmpfs /run; mount --make-rshared /
    mkdir -p /run/systemd/system; cd /run/systemd/system
    for unit in dbus.service dbus.socket systemd-udevd.service systemd-udev-trigger.service \
        systemd-udevd-control.socket systemd-udevd-kernel.socket; do ln -s /dev/null $unit; done
    container=docker exec /lib/systemd/systemd --unit basic.target
";

pub fn is_inside() -> bool {
    Path::new("/run/systemd/container").exists()
}

/// Starts the container, runs this program in it with the same arguments, and returns whether that passed.
#[expect(clippy::zombie_processes, reason = "the container runs until the guest powers off")]
pub fn run_inside(arguments: &[String]) -> bool {
    fs::create_dir_all(CGROUP).unwrap();
    for above in Path::new(CGROUP).ancestors().skip(1).take(2).collect::<Vec<_>>().iter().rev() {
        fs::write(above.join("cgroup.subtree_control"), CONTROLLERS).unwrap();
    }
    let enter = format!("echo 0 > {CGROUP}/cgroup.procs; exec unshare --cgroup sh -ec \"$0\"");
    Command::new("unshare")
        .args(["--pid", "--fork", "--mount-proc", "sh", "-ec", &enter, ENTRYPOINT])
        .stdin(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let init = wait_for("the container's systemd", || {
        let processes = fs::read_to_string(format!("{CGROUP}/init.scope/cgroup.procs"));
        processes.unwrap_or_default().lines().next().map(str::to_owned).ok_or(())
    });
    let nsenter = format!("nsenter --target {init} --pid --mount --cgroup");
    until("its start", || try_sh(&format!("{nsenter} systemctl is-active basic.target")).is_ok());
    fs::write(format!("{CGROUP}/cgroup.subtree_control"), CONTROLLERS).unwrap();
    let script = format!(
        "mkdir {CGROUP}/exec; echo 0 > {CGROUP}/exec/cgroup.procs; exec {nsenter} /payload/node \"$@\""
    );
    Command::new("sh").args(["-ec", &script, "sh"]).args(arguments).status().unwrap().success()
}
