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
    the_socket_that_answers_and_has_containers_is_used,
    a_runtime_that_reports_no_resources_is_warned_of,
    cruns_child_can_have_another_name,
}

fn start(policy: &str) -> (Agent, Cri) {
    let agent = Agent::prepare("");
    agent.write_policy("p", policy);
    let cri = Cri::serve(&agent);
    agent.launch(None);
    (agent, cri)
}

fn the_socket_that_answers_and_has_containers_is_used() {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {unified: {pids.max: 99}}");
    let run = agent.folder.join("host/run");
    fs::create_dir_all(run.join("k3s/containerd")).unwrap();
    drop(std::os::unix::net::UnixListener::bind(run.join("k3s/containerd/containerd.sock")));
    agent.launch(None);
    let warning = agent.expect_event("warning", "--cri-socket").to_string();
    for tried in ["k3s/containerd/containerd.sock", "k0s/containerd.sock (no socket)", "microk8s"] {
        assert!(warning.contains(tried), "{warning}");
    }

    // The first runtime to answer is one that kubelet does not use.
    let _unused = Cri::serve_as("containerd", &run.join("k0s/containerd.sock"));
    agent.expect_metric("connected peer=\"cri\"", 1);
    let app = agent.unannounced_pod("web", Driver::Cgroupfs).container(
        "app",
        usual(),
        Runtime::default(),
    );
    app.make();
    Cri::serve_as("containerd", &run.join("containerd/containerd.sock")).store(&app);
    app.expect("pids.max", 99);
    let examined = String::from_utf8(agent.cli("doctor").stdout).unwrap();
    assert!(examined.contains("run/containerd/containerd.sock, with 1 containers"), "{examined}");
}

fn a_runtime_that_reports_no_resources_is_warned_of() {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {unified: {pids.max: 99}}");
    let app = agent.unannounced_pod("web", Driver::Cgroupfs).container(
        "app",
        usual(),
        Runtime::default(),
    );
    app.make();
    Cri::serve_as("docker", &agent.folder.join("cri.sock")).store(&app);
    agent.launch(None);
    agent.expect_event("warning", "reports no resources");
    app.expect("pids.max", 99);
}

fn cruns_child_can_have_another_name() {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {memory: {max: 32Mi}}");
    let cri = Cri::serve_as("cri-o", &agent.folder.join("cri.sock"));
    // The annotation is the pod's own text, so it can also name a directory that is not the container's.
    let [mut named, stray] = ["work", ".."].map(|name| {
        let mut pod = agent.unannounced_pod("web", Driver::Systemd);
        pod.request.annotations.insert("run.oci.systemd.subgroup".into(), name.into());
        let crun = Runtime { nests: true, subgroup: "work", ..Runtime::default() };
        let app = pod.container("app", usual(), crun);
        app.make();
        cri.store(&app);
        app
    });
    agent.launch(None);
    named.inner().expect(files().memory, 32 * MI);
    named.spawn();
    named.order("hog 64").unwrap();
    assert_eq!(agent.expect_events("oom", 1)[0]["limit"], "container");
    agent.expect_state(&stray.id, files().memory, "enforced");
    assert_eq!(stray.parent().read(files().memory), "max");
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
