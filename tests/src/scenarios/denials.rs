//! `onForeignWrite: Deny`, which has the kernel refuse writes from pods and login sessions.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::symlink,
    process::{Child, Command, Stdio},
};

use aya::programs::loaded_programs;
use serde_json::json;

use crate::harness::{
    Agent, Cgroup, Container, MI, NriSocket, Resources, Runtime, files, has_bpf_lsm, is_v2, until,
    usual,
};

super::scenarios! {
    a_limit_that_would_kill_is_denied needs Lsm,
    the_same_with_kprobes needs Lsm,
    the_writers_cgroup_decides needs LsmAndSolitude,
    windows_pauses_and_the_agents_end_let_everyone_through needs Lsm,
    a_flood_of_denials_is_counted needs Lsm,
    nothing_is_denied_while_the_runtime_cannot_be_found needs LsmAndSolitude,
    the_program_is_only_attached_while_a_policy_asks needs LsmAndSolitude,
    without_the_lsm_the_policy_says_so_and_repairs,
}

const POLICY: &str = "selector: {matchLabels: {app: web}}, onForeignWrite: Deny, container: {unified: {pids.max: 512}}";

/// A shell in some cgroup, under any name.
struct Shell(Child);

impl Shell {
    fn start(cgroup: &Cgroup, name: &str) -> Self {
        let folder = format!("/tmp/shell{}", cgroup.0.replace('/', "_"));
        fs::create_dir_all(&folder).unwrap();
        let program = format!("{folder}/{name}");
        // The kernel names a process after its file, and busybox picks its role by the first argument.
        let _ = symlink("/busybox", &program);
        let mut shell = Command::new(program);
        std::os::unix::process::CommandExt::arg0(&mut shell, "sh");
        let mut shell = Self(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        assert!(shell.run(&format!("printf {name} > /proc/$$/comm")));
        cgroup.add_process(shell.0.id());
        shell
    }

    /// Runs a line of builtins, and returns whether it has succeeded.
    fn run(&mut self, line: &str) -> bool {
        writeln!(self.0.stdin.as_ref().unwrap(), "{{ {line}; }} 2>/dev/null; echo $?").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap() == "0"
    }

    fn can_write(&mut self, cgroup: &Cgroup, file: &str, value: i64) -> bool {
        self.run(&format!("echo {value} > {}", cgroup.path(file).display()))
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Waits until the policy is in force for the container, and a write from `shell` shows it.
#[track_caller]
fn expect_denial(agent: &Agent, app: &Container<'_>, shell: &mut Shell) {
    agent.expect_state(&app.id, "onForeignWrite", "enforced");
    until("a denial", || !shell.can_write(app, "pids.max", 512));
}

fn a_limit_that_would_kill_is_denied() {
    deny_a_deadly_limit("");
}

fn the_same_with_kprobes() {
    deny_a_deadly_limit("--observer kprobe");
}

fn deny_a_deadly_limit(flags: &str) {
    let agent = Agent::start(flags);
    let ((_web, mut app), (_db, mut plain)) =
        (agent.usual_pod_and_app("web"), agent.usual_pod_and_app("db"));
    let tools = agent.pod("tools").run("app", usual());
    let mut shell = Shell::start(&tools, "sh");
    assert!(shell.run(&format!("exec 3> {}", app.path(files().memory).display())));
    agent.set_policy("p", Some(POLICY));
    expect_denial(&agent, &app, &mut shell);
    for one in [&mut app, &mut plain] {
        one.order("take 24").unwrap();
    }

    assert!(!shell.can_write(&app, files().memory, 8 * MI));
    assert!(!shell.run("echo 8388608 >&3"), "a descriptor that was open already has passed");
    assert_eq!(app.order("ping").unwrap(), "ok");
    let event = agent.expect_event("drift", files().memory);
    assert_eq!(
        json!([event["action"], event["wanted"], event["writer"]["pid"], event["id"]]),
        json!(["denied", (64 * MI).to_string(), shell.0.id(), app.id])
    );
    assert!(agent.done("events --type drift").contains("was denied a write to memory."));
    assert!(agent.explain(&app.id).settings.iter().all(|setting| setting.last_drift.is_none()));
    // Reads, and writes to the files that the agent does not keep, go on as before.
    assert!(shell.run(&format!("read value < {}", app.path(files().memory).display())));
    assert!(shell.can_write(&app, files().huge, 0));
    if is_v2() {
        assert!(!shell.can_write(&app, "cpu.weight.nice", 19));
        // Without the policy, the repair comes too late. Cgroup v1 refuses such a limit by itself.
        assert!(shell.can_write(&plain, files().memory, 8 * MI));
        assert_eq!(plain.order("ping"), None);
    }
}

fn the_writers_cgroup_decides() {
    let agent = Agent::with_policy(POLICY);
    let pod = agent.pod("web");
    let app =
        pod.container("app", usual(), Runtime { nests: is_v2(), ..Runtime::default() }).started();
    let (inner, tools) = (app.inner(), agent.pod("tools").run("app", usual()));
    expect_denial(&agent, &app, &mut Shell::start(&tools, "sh"));

    let session =
        |number| Cgroup::make(&format!("/user.slice/user-0.slice/session-{number}.scope"));
    let deep = Cgroup::make(&format!("{}{}", agent.pod("deep").cgroup.0, "/a".repeat(30)));
    let stranger = agent.unannounced_pod("stranger", crate::harness::Driver::Systemd);
    let conmon = Cgroup::make(&pod.cgroup.child("crio-conmon-0123.scope").0);
    let writers = [
        (session(1), "sh", false),
        (session(2), "kubelet", true),
        (Cgroup::make("/system.slice/tuned.service"), "sh", true),
        (conmon, "conmon", true),
        (inner.clone(), "sh", false),
        (tools.cgroup.clone(), "kubelet", false),
        (Cgroup::make(&stranger.cgroup.child("app").0), "containerd", false),
        (deep, "sh", false),
    ];
    let mut shells = writers.each_ref().map(|(cgroup, name, _)| Shell::start(cgroup, name));
    // The login sessions and the processes are new, so the agent has to find them first.
    until("the first session to be denied", || !shells[0].can_write(&inner, "pids.max", 512));
    for index in [1, 3] {
        until("a part of the node to pass", || shells[index].can_write(&inner, "pids.max", 512));
    }
    for (shell, (cgroup, name, may_write)) in shells.iter_mut().zip(&writers) {
        for level in [&app.cgroup, &inner] {
            assert_eq!(shell.can_write(level, "pids.max", 100), *may_write, "{name} in {cgroup:?}");
            level.expect("pids.max", 512);
        }
    }
}

fn windows_pauses_and_the_agents_end_let_everyone_through() {
    let agent = Agent::with_policy(POLICY);
    let (mut app, tools) =
        (agent.pod("web").run("app", usual()), agent.pod("tools").run("app", usual()));
    let mut shell = Shell::start(&tools, "sh");
    for pause in ["pause shop/web/app", "pause"] {
        expect_denial(&agent, &app, &mut shell);
        agent.done(pause);
        assert!(shell.can_write(&app, "pids.max", 100));
        agent.done("resume");
        app.expect("pids.max", 512);
    }
    expect_denial(&agent, &app, &mut shell);
    agent.kill();
    until("the dead agent's program to go", || shell.can_write(&app, "pids.max", 512));
    agent.launch(None);

    expect_denial(&agent, &app, &mut shell);
    app.update(&Resources { cpu_quota: 80_000, ..usual() });
    until("the window to let a write through", || shell.can_write(&app, "pids.max", 512));
    app.wait_for_window();
    expect_denial(&agent, &app, &mut shell);
    assert_eq!(app.read(files().quota), "80000");

    agent.set_policy("p", Some(&POLICY.replace("Deny", "Repair")));
    until("the policy's change", || shell.can_write(&app, "pids.max", 512));
}

fn a_flood_of_denials_is_counted() {
    let agent = Agent::with_policy(POLICY);
    let (app, tools) =
        (agent.pod("web").run("app", usual()), agent.pod("tools").run("app", usual()));
    let mut shell = Shell::start(&tools, "sh");
    expect_denial(&agent, &app, &mut shell);
    let path = app.path(files().quota);
    shell.run(&format!("for i in $(seq 500); do echo 7000 > {}; done", path.display()));
    agent.expect_metric("observer_writes_total result=\"denied\"", 501);
    agent.expect_metric("drift_total action=\"denied\"", 501);
    assert!(agent.metric("observer_merged_writes_total") > 400);
    assert_eq!(app.read(files().quota), "50000");
}

fn nothing_is_denied_while_the_runtime_cannot_be_found() {
    let agent = Agent::with_policy(POLICY);
    let (app, tools) =
        (agent.pod("web").run("app", usual()), agent.pod("tools").run("app", usual()));
    let mut shell = Shell::start(&tools, "sh");
    expect_denial(&agent, &app, &mut shell);
    // The stand-in runtime has none of the usual names.
    let _runtime = NriSocket::open(&agent).connect("0.12.0", &[&app, &tools]);
    expect_fallback(&agent, &app, "the runtime's process and its cgroup cannot be found");
}

fn the_program_is_only_attached_while_a_policy_asks() {
    let attached = || {
        let links = aya::programs::loaded_links().flatten();
        let ids: Vec<_> = links.map(|link| link.program_id()).collect();
        let programs = loaded_programs().flatten().filter(|one| one.name() == b"deny_write");
        programs.filter(|program| ids.contains(&program.id())).count()
    };
    let agent = Agent::with_policy(&format!("mode: Audit, {POLICY}"));
    let app = agent.pod("web").run("app", usual());
    until("other agents' programs to go", || attached() == 0);
    agent.set_policy("p", Some(POLICY));
    agent.expect_state(&app.id, "onForeignWrite", "enforced");
    assert_eq!(attached(), 1);
    agent.set_policy("p", None);
    until("the program to be detached", || attached() == 0);
}

fn without_the_lsm_the_policy_says_so_and_repairs() {
    let agent = Agent::start(if has_bpf_lsm() { "--observer inotify" } else { "" });
    agent.set_policy("p", Some(POLICY));
    let app = agent.pod("web").run("app", usual());
    let cause = match (has_bpf_lsm(), crate::harness::has_fentry()) {
        (true, _) => "the agent does not use eBPF",
        (false, true) => "add bpf to its lsm= parameter",
        (false, false) => "cannot attach to file_permission",
    };
    expect_fallback(&agent, &app, cause);
}

#[track_caller]
fn expect_fallback(agent: &Agent, app: &Container<'_>, cause: &str) {
    let setting = agent.expect_state(&app.id, "onForeignWrite", "unsupported");
    assert!(setting.reason().contains(cause), "{setting:?}");
    agent.expect_event("warning", "policy p says onForeignWrite: Deny");
    assert!(Shell::start(app, "sh").can_write(app, "pids.max", 100));
    app.expect("pids.max", 512);
}
