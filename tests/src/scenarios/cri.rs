//! What the agent learns from CRI when hooks are missed.

use std::fs;

use crate::harness::{
    Agent, Container, Cri, Driver, MI, NriSocket, Resources, Runtime, files, usual, with_memory,
};

super::scenarios! {
    a_container_that_is_never_announced_is_found,
    without_hooks_the_runtime_says_what_is_a_resize,
    another_plugins_silent_update_is_taken_up,
    a_percentage_does_not_compound_when_the_state_is_lost,
}

fn start(policy: &str) -> (Agent, Cri) {
    let agent = Agent::prepare("");
    agent.write_policy("p", policy);
    let cri = Cri::serve(&agent);
    agent.launch(None);
    (agent, cri)
}

/// Resizes it as containerd does, whose status never lags behind the files.
fn resize(cri: &Cri, container: &mut Container<'_>, resources: Resources) {
    container.request.container_resources = Some(resources);
    cri.store(container);
    container.rewrite(false);
}

fn a_container_that_is_never_announced_is_found() {
    let (agent, cri) = start("container: {unified: {pids.max: 99}}");
    let mut nri = NriSocket::open(&agent).connect("", &[]);
    let pod = agent.unannounced_pod("web", Driver::Systemd);
    let [mut first, second, unknown] =
        ["c1", "c2", "c3"].map(|name| pod.container(name, usual(), Runtime::default()));
    nri.start(&mut first);

    cri.store(&second);
    second.make();
    second.expect("pids.max", 99);
    nri.tell("StopContainer", &unknown);
    assert_eq!([agent.metric("containers"), agent.metric("late_containers_total")], [2, 1]);

    agent.terminate();
    let state = fs::read_dir(agent.folder.join("state"))
        .unwrap()
        .flat_map(|file| fs::read(file.unwrap().path()).unwrap());
    let written = agent.log() + &String::from_utf8_lossy(&state.collect::<Vec<_>>());
    assert!(written.contains(&second.id) && !written.contains(Cri::SECRET));
}

fn without_hooks_the_runtime_says_what_is_a_resize() {
    let (agent, cri) = start("container: {memory: {max: 50%}}");
    let mut app = agent.unannounced_pod("web", Driver::Cgroupfs).container(
        "app",
        usual(),
        Runtime::default(),
    );
    app.make();
    cri.store(&app);
    app.expect(files().memory, 32 * MI);

    resize(&cri, &mut app, Resources { cpu_quota: 70_000, ..with_memory(128) });
    app.expect(files().memory, 64 * MI);
    agent.expect_event("change", "70000");
    app.wait_for_window();
    // CRI knows of no such value, so this one is drift.
    app.overwrite(files().quota, 7000);
    app.expect(files().quota, 70_000);
    assert_eq!(agent.expect_event("drift", "\"found\":\"7000")["writer"]["comm"], "tuner");
    assert_eq!(agent.metric(&format!("drift_total file=\"{}\"", files().quota)), 1);
}

fn another_plugins_silent_update_is_taken_up() {
    let (agent, cri) = start("");
    let mut nri = NriSocket::open(&agent).connect("", &[]);
    let pinned = |cpus: &str| Resources { cpuset_cpus: cpus.into(), ..usual() };
    let mut app = agent.unannounced_pod("web", Driver::Cgroupfs).container(
        "app",
        pinned("0"),
        Runtime::default(),
    );
    nri.start(&mut app);

    resize(&cri, &mut app, pinned("1"));
    assert_eq!(agent.expect_event("change", "cpuset.cpus")["to"], "1");
    app.expect("cpuset.cpus", 1);
}

fn a_percentage_does_not_compound_when_the_state_is_lost() {
    let (agent, cri) = start("container: {memory: {max: 50%}}");
    let socket = NriSocket::open(&agent);
    let mut app =
        agent.unannounced_pod("web", Driver::Systemd).container("app", usual(), Runtime::default());
    let (mut nri, asked) = (socket.connect("", &[]), app.request.clone());
    nri.start(&mut app);
    agent.kill();
    let edited = std::mem::replace(&mut app.request, asked);
    cri.store(&app);
    app.request = edited;
    cri.store(&app);

    fs::remove_dir_all(agent.folder.join("state")).unwrap();
    agent.launch(None);
    let _nri = socket.connect("", &[&app]);
    let setting = agent.expect_state(&app.id, files().memory, "enforced");
    assert_eq!(
        (setting.wanted, app.read(files().memory)),
        (Some((32 * MI).to_string()), (32 * MI).to_string())
    );
    agent.set_policy("p", None);
    app.expect(files().memory, 64 * MI);
}
