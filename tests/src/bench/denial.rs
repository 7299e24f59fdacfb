//! What `onForeignWrite: Deny` adds to every read and write on the node, and the agent's memory with
//! every feature on.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use super::{
    launch::restart_with,
    probe::{now, settle, since},
    site::Site,
    table::{compare, row},
};
use crate::harness::{Agent, counter};

const CALLS: u32 = 5000;
const RUNS_IN_ROUND: usize = 25;
/// How often the mode is set. It alternates between `Repair` and `Deny`. Each change patches kernel
/// code that a busy node is running, and the emulator does not survive many of those.
const ROUNDS: usize = 6;

pub fn run(site: &Site<'_>) {
    let agent = site.agent;
    restart_with(agent, "--tiers --koordinator");
    let path = agent.folder.join("plain");
    fs::write(&path, "x").unwrap();
    let file = fs::File::options().read(true).write(true).open(path).unwrap();
    let time = |call: &dyn Fn() -> usize| {
        let started = now();
        (0..CALLS).for_each(|_| assert_eq!(call(), 1));
        since(started) / CALLS
    };
    let [mut reads, mut writes] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
    for round in 0..ROUNDS {
        let denies = round % 2;
        let spec = ["onForeignWrite: Repair", "onForeignWrite: Deny"][denies];
        agent.set_policy("deny", Some(spec));
        if denies == 1 {
            agent.expect_state(&site.containers[0].id, "onForeignWrite", "enforced");
        }
        settle(agent.pid(), Duration::from_millis(500));
        for _ in 0..RUNS_IN_ROUND {
            reads[denies].push(time(&|| file.read_at(&mut [0], 0).unwrap()));
            writes[denies].push(time(&|| file.write_at(b"x", 0).unwrap()));
        }
    }
    for (call, runs) in [("read", reads), ("write", writes)] {
        // A busy machine adds more to a run than the LSM program does, so the fastest runs count.
        let [without, with] = runs.map(|times| times.into_iter().min().unwrap());
        let what = format!("A {call} of one byte of an ordinary file under Deny");
        compare(&what, with, ("Repair", without), None);
    }
    // A fresh start leaves out what the benchmark's own queries have allocated.
    restart_with(agent, "--tiers --koordinator");
    settle(agent.pid(), Duration::from_millis(1500));
    report_memory(agent);
    agent.set_policy("deny", None);
    restart_with(agent, "");
}

fn report_memory(agent: &Agent) {
    let pid = agent.pid();
    let heap = counter(pid, "status", "RssAnon:");
    // The series is absent when the agent runs without a Kubernetes client.
    let is_connected = agent.series("connected peer=\"kubernetes\"").contains(&1.0);
    let client = if is_connected { "connected" } else { "off" };
    for (what, label, most) in [("Resident memory", "VmRSS:", 24), ("Its peak", "VmHWM:", 64)] {
        let kibibytes = counter(pid, "status", label);
        let shown = format!("{}.{} MiB", kibibytes >> 10, kibibytes % 1024 * 10 / 1024);
        row(
            &format!("{what}, Kubernetes client {client}"),
            [&shown, "", ""],
            Some((&format!("{most} MiB"), kibibytes <= most << 10)),
        );
    }
    row(
        "The resident memory that is not mapped files",
        [&format!("{} MiB", heap >> 10), "", ""],
        None,
    );
}
