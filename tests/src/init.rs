//! The guest's first process: sets the machine up, runs one role, and powers off.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::Path,
    process::Command,
};

use nix::{
    mount::{self, MsFlags},
    sys::{reboot, termios, wait},
    unistd,
};

use crate::{
    harness::until,
    heartbeat::{self, Activity, BENCHMARK_LIMIT, USUAL_LIMIT},
};

/// This file exists only in a guest.
pub const MARKER: &str = "/cgwarden-guest";
const ROLES: [&str; 7] = ["cgwarden-bench", "test", "demo", "workload", "hog", "tuner", "confine"];
const V1_HIERARCHIES: [&str; 7] =
    ["memory", "cpu,cpuacct", "cpuset", "hugetlb", "blkio", "pids", "freezer"];

/// The arguments are the cgroup version, the role to run, and that role's arguments.
pub fn run(arguments: &[String]) {
    for (kind, target) in
        [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("tmpfs", "/tmp")]
    {
        mount(kind, target, "");
    }
    heartbeat::start();
    // The kernel logs to the first serial port, so our output goes to the second.
    let terminal = File::options().read(true).write(true).open("/dev/ttyS1").unwrap();
    unistd::dup2_stdin(&terminal).unwrap();
    unistd::dup2_stdout(&terminal).unwrap();
    unistd::dup2_stderr(&terminal).unwrap();

    mount("devpts", "/dev/pts", "");
    mount("bpf", "/sys/fs/bpf", "");
    mount("securityfs", "/sys/kernel/security", "");
    mount("debugfs", "/sys/kernel/debug", "");
    install_programs();
    if Path::new("/debian.tar").exists() {
        shell("tar -xf /debian.tar -C /; ln -s usr/lib /lib; ln -s usr/lib64 /lib64");
    }
    if Path::new("/modules.tar").exists() {
        shell(
            "tar -xf /modules.tar -C /tmp; for module in /tmp/*.ko; do insmod $module; rm $module; done",
        );
    }
    mount_cgroups(&arguments[0]);
    prepare_disks();
    // With pages of 16 KiB, this is not the default size of a huge page.
    fs::write("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "8").unwrap();
    shell("ip link set lo up");

    let mut role = Command::new(format!(
        "/bin/{}",
        if arguments[1] == "shell" { "setsid" } else { &arguments[1] }
    ));
    if arguments[1] == "shell" {
        println!("The agent is /bin/cgwarden. Leave the shell to power off.");
        role.args(["-c", "sh"]);
    }

    // The scenarios announce themselves one by one, and the host does not watch a shell.
    let _activity = match arguments[1].as_str() {
        "demo" => Some(Activity::begin("the demo", USUAL_LIMIT)),
        "cgwarden-bench" => Some(Activity::begin("the benchmark", BENCHMARK_LIMIT)),
        _ => None,
    };
    let child = role.args(&arguments[2..]).env("PATH", "/bin").spawn().unwrap().id();
    let passed = loop {
        let status = wait::wait().unwrap();
        if status.pid().is_some_and(|pid| pid.as_raw().cast_unsigned() == child) {
            break matches!(status, wait::WaitStatus::Exited(_, 0));
        }
    };
    power_off(passed);
}

pub fn power_off(passed: bool) -> ! {
    println!("\nguest verdict: {}", if passed { "passed" } else { "failed" });
    termios::tcdrain(std::io::stdout()).unwrap();
    let Err(errno) = reboot::reboot(reboot::RebootMode::RB_POWER_OFF);
    panic!("cannot power off: {errno}");
}

pub fn mount(kind: &str, target: &str, options: &str) {
    fs::create_dir_all(target).unwrap();
    mount::mount(Some(kind), target, Some(kind), MsFlags::empty(), Some(options))
        .unwrap_or_else(|errno| panic!("mount {target}: {errno}"));
}

pub fn shell(script: &str) {
    let output =
        Command::new("/bin/sh").args(["-ec", script]).env("PATH", "/bin").output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

fn install_programs() {
    fs::create_dir_all("/bin").unwrap();
    File::create(MARKER).unwrap();
    for role in ROLES {
        symlink("/init", format!("/bin/{role}")).unwrap();
    }
    symlink("/cgwarden", "/bin/cgwarden").unwrap();
    assert!(
        Command::new("/busybox")
            .args(["--install", "-s", "/bin"])
            .output()
            .unwrap()
            .status
            .success()
    );
}

fn mount_cgroups(version: &str) {
    if version == "v2" {
        return mount("cgroup2", "/sys/fs/cgroup", "");
    }
    mount("tmpfs", "/sys/fs/cgroup", "");
    for controllers in V1_HIERARCHIES {
        mount("cgroup", &format!("/sys/fs/cgroup/{controllers}"), controllers);
    }
    symlink("cpu,cpuacct", "/sys/fs/cgroup/cpu").unwrap();
    // Before 5.11 a child's memory is not charged to its parent without this. systemd sets it too.
    fs::write("/sys/fs/cgroup/memory/memory.use_hierarchy", "1").unwrap();
    if version == "hybrid" {
        mount("cgroup2", "/sys/fs/cgroup/unified", "");
    }
}

/// Puts 128 MiB of swap on the first disk, and mounts a partition of the second at `/data`. The three other
/// partitions are for [`crate::harness::StateDisk`].
fn prepare_disks() {
    until("both disks", || {
        ["/dev/nvme0n1", "/dev/nvme1n1"].iter().all(|disk| Path::new(disk).exists())
    });
    let disk = File::options().write(true).open("/dev/nvme1n1").unwrap();
    let mut start_mib = 1_u32;
    for (index, size_mib) in (0..).zip([256, 24, 24, 24]) {
        let [start, size] = [start_mib, size_mib].map(|mib| (mib * 2048).to_le_bytes());
        let entry = [[0, 0, 0, 0], [0x83, 0, 0, 0], start, size];
        disk.write_all_at(entry.as_flattened(), 446 + 16 * index).unwrap();
        start_mib += size_mib;
    }
    disk.write_all_at(&[0x55, 0xaa], 510).unwrap();
    disk.sync_all().unwrap();
    drop(disk);
    shell("mkswap /dev/nvme0n1 131072; swapon /dev/nvme0n1; blockdev --rereadpt /dev/nvme1n1");
    shell(
        "mke2fs -b 4096 -i 65536 /dev/nvme1n1p1; mkdir /data; mount -t ext4 /dev/nvme1n1p1 /data",
    );
}
