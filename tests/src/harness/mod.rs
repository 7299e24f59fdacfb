//! Runs the real agent against stand-ins for kubelet, the hook proxy and the container runtime.

mod agent;
mod cgroup;
mod container;
mod cri;
mod cri_o;
mod examples;
mod flood;
mod metrics;
pub mod nri;
mod pins;
mod pod;
mod runtime;
mod terminal;
mod trouble;
pub mod ttrpc;
mod tunable;
mod typed;
mod webhook;

use std::{
    fmt::Debug,
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub use cgwarden_proto::hooks::LinuxContainerResources as Resources;

pub use self::{
    agent::{Agent, Hook},
    cgroup::{Cgroup, Files, files, is_v2, remove_empty_cgroups},
    container::{Container, Workload},
    cri::Cri,
    cri_o::CriO,
    examples::EXAMPLES,
    flood::Flood,
    nri::NriSocket,
    pod::{Driver, Pod},
    runtime::{Runtime, merge},
    terminal::Terminal,
    trouble::{BlockedLog, StateDisk},
    tunable::Tunable,
    typed::{TypedCgroup, TypedLimits},
    webhook::Webhook,
};

pub const MI: i64 = 1 << 20;

/// Returns how long a wait may take. It is far longer than anything takes under emulation, and far
/// shorter than the agent's resync, which could otherwise hide a missed event.
fn patience() -> Duration {
    Duration::from_secs(if Path::new(crate::node::PAYLOAD).exists() { 400 } else { 180 })
}

/// Returns whether the guest runs Linux 5.10, the oldest kernel that the agent supports.
pub fn is_linux_5_10() -> bool {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("5.10.")
}

/// Returns whether the guest's kernel can attach fentry and fexit programs. On arm64 that needs Linux 6.4.
pub fn has_fentry() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    cfg!(target_arch = "x86_64") || !release.starts_with("6.1.") && !is_linux_5_10()
}

/// Returns whether the guest's kernel preempts its own code, and with it eBPF programs.
pub fn is_preemptible() -> bool {
    // A kernel without this file was built for one mode, which for Debian's is `voluntary`.
    let modes = fs::read_to_string("/sys/kernel/debug/sched/preempt").unwrap_or_default();
    modes.contains("(full)") || modes.contains("(lazy)")
}

/// Returns whether the guest's kernel can attach BPF LSM programs, and runs them.
pub fn has_bpf_lsm() -> bool {
    let active = fs::read_to_string("/sys/kernel/security/lsm").unwrap();
    has_fentry() && active.trim().split(',').any(|name| name == "bpf")
}

/// Returns the `MAJOR:MINOR` of a disk or a partition.
pub fn device_number(disk: &str) -> String {
    fs::read_to_string(format!("/sys/class/block/{disk}/dev")).unwrap().trim().to_owned()
}

/// Sends one HTTP request, given as `METHOD PATH`. Returns the status and the body, or `None` if
/// the server does not answer.
pub fn http(address: &str, request: &str, content_type: &str, body: &str) -> Option<(u16, String)> {
    let mut stream =
        TcpStream::connect_timeout(&address.parse().ok()?, Duration::from_secs(5)).ok()?;
    let headers = format!(
        "Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {}",
        body.len()
    );
    stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some((response.split(' ').nth(1)?.parse().ok()?, response.split_once("\r\n\r\n")?.1.to_owned()))
}

/// Frees the page cache that earlier scenarios have left. A full cache makes the whole node reclaim,
/// and then the multi-generational LRU does not hold `memory.low`.
pub fn drop_page_cache() {
    nix::unistd::sync();
    fs::write("/proc/sys/vm/drop_caches", "3").unwrap();
}

/// Calls `look` until it returns `Ok`. On a timeout, it fails with the last error.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, mut look: impl FnMut() -> Result<T, E>) -> T {
    let started = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(last) => assert!(
                started.elapsed() < patience(),
                "gave up waiting for {what}; last saw {last:?}"
            ),
        }
        thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(5), patience() / 500));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()).ok_or(false));
}

/// Waits until `look` gives `expected`.
#[track_caller]
pub fn until_eq<T: Debug + PartialEq<U>, U: Debug>(
    what: &str,
    expected: &U,
    mut look: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {expected:?}"), || {
        let found = look();
        if found == *expected { Ok(()) } else { Err(found) }
    });
}

/// Adds the fields of `changes` to an object, at any depth.
pub fn merge_json(object: &mut serde_json::Value, changes: &serde_json::Value) {
    match changes.as_object() {
        Some(fields) => {
            fields.iter().for_each(|(name, value)| merge_json(&mut object[name], value))
        }
        None => *object = changes.clone(),
    }
}

/// Returns kubelet's request for a container with half a CPU, 64Mi of memory and no swap.
pub fn usual() -> Resources {
    let mut resources = Resources {
        cpu_period: 100_000,
        cpu_quota: 50_000,
        cpu_shares: 512,
        memory_limit_in_bytes: 64 * MI,
        oom_score_adj: 900,
        ..Resources::default()
    };
    if is_v2() {
        resources.unified.insert("memory.swap.max".into(), "0".into());
    } else {
        resources.memory_swap_limit_in_bytes = 64 * MI;
    }
    resources
}

/// Returns [`usual`] with another memory limit.
pub fn with_memory(mebibytes: i64) -> Resources {
    let memory_swap_limit_in_bytes = if is_v2() { 0 } else { mebibytes * MI };
    Resources { memory_limit_in_bytes: mebibytes * MI, memory_swap_limit_in_bytes, ..usual() }
}

/// Reads the number after `label` in a file of `/proc/PID`. If `file` is `task/NAME`, it returns
/// the sum over all threads.
pub fn counter(pid: u32, file: &str, label: &str) -> u64 {
    let read = |path: std::path::PathBuf| -> Option<u64> {
        let text = fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(label))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    match file.strip_prefix("task/") {
        Some(name) => fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .flatten()
            .filter_map(|thread| read(thread.path().join(name)))
            .sum(),
        None => read(format!("/proc/{pid}/{file}").into()).unwrap(),
    }
}

/// Sends SIGSTOP and waits for it to take effect. Until one thread has handled it, the others run on.
pub fn freeze(pid: u32) {
    let process = nix::unistd::Pid::from_raw(pid.cast_signed());
    nix::sys::signal::kill(process, nix::sys::signal::SIGSTOP).unwrap();
    until("every thread to stop", || {
        fs::read_dir(format!("/proc/{pid}/task")).unwrap().all(|thread| {
            fs::read_to_string(thread.unwrap().path().join("stat"))
                .is_ok_and(|stat| stat.contains(") T "))
        })
    });
}

pub fn page_size() -> i64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap()
}
