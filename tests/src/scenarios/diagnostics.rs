//! The kernel programs' diagnostics, which the agent logs at debug level.

use std::{
    fs,
    os::fd::AsFd,
    process::{Command, Stdio},
    time::Instant,
};

use aya::maps::MapData;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::Value;

use crate::harness::{Agent, Cgroup, Container, files, until, usual};

super::scenarios! {
    kernel_diagnostics_are_logged_at_debug_level,
    kernel_diagnostics_are_not_even_sent_at_info_level,
}

const LONG_NAME: &str = "eBPF read only the first 159 bytes of a long cgroup or file name";
/// The programs follow 16 of the directories called `d`, and store a NUL after each.
const DEEP_PATH: &str = "eBPF read only the last 32 bytes of a cgroup path";
const FULL_BUFFER: &str = "eBPF dropped an event because the event buffer is full";

fn kernel_diagnostics_are_logged_at_debug_level() {
    for filter in ["debug", "info,cgwarden_ebpf=debug"] {
        // Other scenarios' OOM kills can fill the buffer as soon as the programs are attached.
        let started = Instant::now();
        let agent = Agent::start(&format!("--event-buffer 8Ki --log-level {filter}"));
        let app = agent.pod("web").run("app", usual());
        assert!(cause_problems(&agent, &app), "the programs sent no diagnostics");
        let seconds = usize::try_from(started.elapsed().as_secs()).unwrap();

        for message in [LONG_NAME, DEEP_PATH, FULL_BUFFER] {
            until(message, || !logged(&agent, message).is_empty());
            let lines = logged(&agent, message);
            assert!(lines.iter().all(|line| line["level"] == "DEBUG"), "{lines:#?}");
            // Each problem is logged at most once a second, however often it happens.
            assert!(lines.len() <= seconds + 1, "{lines:#?}");
        }
        assert_eq!(logged(&agent, "eBPF cannot"), [Value::Null; 0]);
    }
}

fn kernel_diagnostics_are_not_even_sent_at_info_level() {
    let agent = Agent::start("--event-buffer 8Ki");
    let app = agent.pod("web").run("app", usual());
    assert!(!cause_problems(&agent, &app), "the programs woke the agent for a diagnostic");
    for message in [LONG_NAME, DEEP_PATH, FULL_BUFFER] {
        assert_eq!(logged(&agent, message), [Value::Null; 0]);
    }
}

/// Causes a long name, a deep path and an overflow, and waits until the agent has dealt with them.
///
/// Returns whether the kernel programs sent any diagnostic.
fn cause_problems(agent: &Agent, app: &Container<'_>) -> bool {
    let deep = Cgroup::make(&format!("/deep{}{}", agent.number, "/d".repeat(20)));
    let was_sent = agent.while_frozen(|| {
        Cgroup::make(&app.parent().child(&"n".repeat(200)).0);

        let mut writer = Command::new("/bin/sh")
            .arg("-c")
            .arg(format!("read go; echo 7000 > {}", app.path(files().quota).display()))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        deep.add_process(writer.id());
        // `wait` closes the shell's input, which lets it go on to the write.
        assert!(writer.wait().unwrap().success());

        // The buffer has room for 29 writes, and the kernel merges none of a file's first 20 values.
        for value in 7000..7020 {
            for file in [files().quota, files().weight, "pids.max"] {
                app.write(file, value);
            }
        }
        has_unread_diagnostics(agent)
    });
    app.expect(files().quota, 50_000);
    agent.expect_event("warning", "kernel events were lost");
    was_sent
}

/// Returns whether aya-log's ring buffer in the agent is readable, without consuming anything.
fn has_unread_diagnostics(agent: &Agent) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid())).unwrap();
    let ring = descriptors
        .filter_map(|descriptor| {
            let info = fs::read_to_string(descriptor.unwrap().path()).unwrap();
            let id = info.lines().find_map(|line| line.strip_prefix("map_id:\t"))?;
            Some(MapData::from_id(id.parse().unwrap()).unwrap())
        })
        .find(|map| map.info().unwrap().name() == b"AYA_LOGS")
        .unwrap();
    poll(&mut [PollFd::new(ring.fd().as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

/// Returns the complete lines of the agent's log that contain `text`.
fn logged(agent: &Agent, text: &str) -> Vec<Value> {
    let log = agent.log();
    let lines =
        log.split_inclusive('\n').filter(|line| line.ends_with('\n') && line.contains(text));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}
