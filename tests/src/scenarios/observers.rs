//! Each way of seeing kernel events, and the choice between them.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};

use crate::harness::{
    Agent, Cgroup, Tunable, Workload, files, has_fentry, is_linux_5_10, until, usual, with_memory,
};

super::scenarios! {
    the_best_mechanism_is_chosen_and_shown,
    kprobes_name_writers_and_victims needs Solitude,
    a_write_whose_kretprobe_is_skipped_is_repaired needs Solitude,
    one_feature_falls_back_alone needs Solitude,
    nothing_is_attached_through_ftrace_while_that_is_off needs LastTurn,
    the_self_test_finds_programs_that_never_run needs FentryAndLastTurn,
    pids_are_those_of_the_agents_namespace needs Solitude,
}

const FTRACE: &str = "/proc/sys/kernel/ftrace_enabled";

/// Checks the mechanism and the reason of lifecycle, writes and OOM kills in the metric and in `doctor`.
#[track_caller]
fn assert_mechanisms(agent: &Agent, expected: [(&str, &str); 3]) {
    let findings: Vec<Value> = serde_json::from_slice(&agent.cli("doctor -o json").stdout).unwrap();
    for (feature, (mechanism, reason)) in ["lifecycle", "writes", "oom"].into_iter().zip(expected) {
        let labels = format!("feature=\"{feature}\" mechanism=\"{mechanism}\" reason=\"{reason}\"");
        let series = agent.series(&format!("observer_feature_info {labels}"));
        assert_eq!(series, [1.0], "{labels}\n{}", agent.log());
        let finding = findings.iter().find(|one| one["check"] == format!("observer {feature}"));
        let detail = finding.unwrap()["detail"].as_str().unwrap();
        assert!(detail.starts_with(&format!("the agent uses {mechanism}")), "{detail}");
        assert_eq!(detail.ends_with(')'), reason != "best", "{detail}");
    }
}

/// Causes a drift, an OOM kill and an end, and returns the events of the first two.
fn cause_each_event(agent: &Agent) -> [Value; 2] {
    let mut app = agent.pod("web").run("app", with_memory(32));
    let pid = app.overwrite(files().quota, 7000);
    app.expect(files().quota, 50_000);
    let drift = agent.expect_events("drift", 1).remove(0);
    assert!(drift["writer"].is_null() || drift["writer"]["pid"] == pid, "{drift}");
    app.order("hog 64").unwrap();
    let oom = agent.expect_events("oom", 1).remove(0);
    assert_eq!([&oom["victims"][0]["comm"], &oom["limit"]], ["hog", "container"]);
    app.exit();
    agent.expect_metric("gc_total trigger=\"kernel\"", 1);
    [drift, oom]
}

/// The kernel sets this bit of its taint when it logs a warning.
fn assert_kernel_has_not_warned() {
    let taint: u64 =
        fs::read_to_string("/proc/sys/kernel/tainted").unwrap().trim().parse().unwrap();
    let log = std::process::Command::new("/bin/dmesg").output().unwrap().stdout;
    let log = String::from_utf8_lossy(&log);
    assert_eq!(taint & 1 << 9, 0, "{:.3000}", log.split_once("WARNING").unwrap_or_default().1);
}

fn the_best_mechanism_is_chosen_and_shown() {
    let agent = Agent::start("--observer auto");
    let best = if has_fentry() { ("fentry", "best") } else { ("kprobe", "attach") };
    assert_mechanisms(&agent, [("tracepoint", "best"), best, best]);
    assert_eq!(cause_each_event(&agent)[0]["writer"]["comm"], "tuner");
    assert_kernel_has_not_warned();
}

fn kprobes_name_writers_and_victims() {
    let agent = Agent::start("--observer kprobe");
    assert_mechanisms(&agent, [("tracepoint", "best"), ("kprobe", "flag"), ("kprobe", "flag")]);
    let [drift, _] = cause_each_event(&agent);
    assert_eq!([&drift["writer"]["comm"], &drift["writer"]["parent"]], ["tuner", "test"]);

    // The return value tells a refused write from one that has passed.
    let agent = Agent::start("--observer kprobe --log-level trace");
    let app = agent.pod("web").run("app", usual());
    let has_seen =
        |file| agent.log().lines().any(|line| line.contains("saw a write") && line.contains(file));
    app.try_write(files().huge, "nonsense").unwrap_err();
    app.write(files().huge_reserved, 0);
    until("the second write", || has_seen(files().huge_reserved));
    assert!(!has_seen(files().huge));
    assert_kernel_has_not_warned();
}

fn a_write_whose_kretprobe_is_skipped_is_repaired() {
    let agent = Agent::start("--observer kprobe");
    let app = agent.pod("web").run("app", usual());
    let crowd = ["/crowd/a", "/crowd/b"].map(Cgroup::make);
    let (moved, is_over) = (Workload::spawn(&crowd[0], 0), AtomicBool::new(false));
    let pid = moved.pid();
    thread::scope(|scope| {
        // These threads queue for one lock inside `cgroup_file_write`, and so use up the kretprobe's instances.
        for index in 0..40 {
            let (target, is_over) = (&crowd[index % 2], &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    target.add_process(pid);
                }
            });
        }
        let has_no_writer = || agent.events("drift").iter().any(|event| event["writer"].is_null());
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            until("a write to go without its kretprobe", || {
                app.overwrite(files().quota, 7000);
                app.expect(files().quota, 50_000);
                has_no_writer()
            });
        }));
        is_over.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}

fn one_feature_falls_back_alone() {
    let agent = Agent::prepare("");
    agent.launch(Some("without-oom-control"));
    let writes = if has_fentry() { ("fentry", "best") } else { ("kprobe", "attach") };
    assert_mechanisms(&agent, [("tracepoint", "best"), writes, ("kmsg", "btf")]);
    agent.expect_event("warning", "eBPF is not available for OOM kills");
    assert_eq!(cause_each_event(&agent)[0]["writer"]["comm"], "tuner");
}

/// Linux 5.10 refuses to turn ftrace off while an earlier scenario's programs are still being detached.
fn turn_ftrace_off() -> Tunable {
    until("earlier programs to go", || aya::programs::loaded_programs().next().is_none());
    Tunable::set(FTRACE, "0")
}

fn nothing_is_attached_through_ftrace_while_that_is_off() {
    let agent = Agent::prepare("--observer auto");
    let without_ftrace = turn_ftrace_off();
    agent.launch(None);
    let expected = if cfg!(target_arch = "x86_64") {
        agent.expect_event("warning", "kernel.ftrace_enabled is 0");
        [("tracepoint", "best"), ("inotify", "ftrace"), ("kmsg", "ftrace")]
    } else {
        [("tracepoint", "best"), ("kprobe", "ftrace"), ("kprobe", "ftrace")]
    };
    assert_mechanisms(&agent, expected);
    cause_each_event(&agent);
    drop(without_ftrace);
    assert_kernel_has_not_warned();
}

fn the_self_test_finds_programs_that_never_run() {
    let agent = Agent::prepare("");
    let _without_ftrace = turn_ftrace_off();
    let mut command = agent.command(Some("with-ftrace-shown-as-on"));
    let output = command.args(["run", "--observer", "fentry"]).output().unwrap();
    // Linux 5.10 refuses to attach the programs, so there the self-test has nothing to find.
    let cause = if is_linux_5_10() { "resource busy" } else { "attached but do not run" };
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && error.contains(cause), "{error}");
}

fn pids_are_those_of_the_agents_namespace() {
    let agent = Agent::prepare("");
    agent.launch(Some("in-pid-namespace"));
    let app = agent.pod("web").run("app", with_memory(32));
    let children = format!("/proc/{0}/task/{0}/children", agent.pid());
    let inner_agent = fs::read_to_string(children).unwrap();
    let in_namespace = |script: &str| {
        let mut shell = std::process::Command::new("/bin/nsenter");
        let output = shell.args(["-p", "-t", inner_agent.trim(), "/bin/sh", "-c", script]).output();
        String::from_utf8(output.unwrap().stdout).unwrap().trim().parse::<u32>().unwrap()
    };
    let writer =
        in_namespace(&format!("echo $$; echo 7000 > {}", app.path(files().quota).display()));
    assert_eq!(agent.expect_events("drift", 1)[0]["writer"]["pid"], writer);
    let procs = app.path(files().memory).with_file_name("cgroup.procs");
    // On a node in a container, the main process is in the agent's namespace too.
    in_namespace(&format!("sleep 1d > /dev/null 2>&1 & echo $! | tee {}", procs.display()));
    let victim = in_namespace(&format!(
        "echo $$; echo 1000 > /proc/self/oom_score_adj; echo 0 > {}; exec /bin/hog 64",
        procs.display()
    ));
    let event = agent.expect_events("oom", 1).remove(0);
    let named = &event["victims"][0];
    assert_eq!(json!([named["pid"], event["fatal"]]), json!([victim, false]));
    // The kernel's log, from which the RSS comes, has the host's pid.
    assert!(named["rss"].is_u64() && named["host_pid"].as_u64() > Some(victim.into()), "{event}");
}
