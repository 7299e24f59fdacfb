//! The NRI plugin, against a runtime that can be old, new, slow or broken.

use std::fs;

use cgwarden_proto::nri::{
    ContainerAdjustment, ContainerRequest, LinuxResources, SynchronizeRequest,
};

use crate::harness::{
    Agent, Container, Driver, Hook, MI, NriSocket, Resources, Runtime, files, nri::message,
    ttrpc::TO_PLUGIN, until_eq, usual, with_memory,
};

super::scenarios! {
    a_busy_or_silent_runtime_still_gets_the_plugin,
    events_work_in_their_old_and_new_forms,
    a_reply_claims_only_what_it_changes needs V2,
    zeros_in_an_update_mean_unchanged,
    a_write_that_blocks_holds_up_no_reply,
    a_container_from_a_gap_is_caught_up,
    only_one_of_the_proxy_and_nri_adjusts,
    direct_only_adjusts_nothing_but_can_refuse,
}

fn planned(agent: &Agent, resources: Resources) -> Container<'_> {
    agent.unannounced_pod("web", Driver::Systemd).container("app", resources, Runtime::default())
}

fn expect_readiness(agent: &Agent, status: u16) {
    until_eq("readiness", &status, || agent.http("/readyz").unwrap().0);
}

fn a_busy_or_silent_runtime_still_gets_the_plugin() {
    let long = "x".repeat(4000);
    let agent = Agent::with_policy(&format!(
        "inject: {{env: {{A: {long}, B: {long}}}}}, container: {{unified: {{pids.max: 99}}}}"
    ));
    let socket = NriSocket::open(&agent);
    // This runtime claims a version, and closes the socket on the events that came with it.
    assert_eq!(socket.configure("0.12.0").mask, 0x1fff);
    let mut silent = socket.configure("0.12.0");
    assert_eq!((silent.mask, silent.link.receive()), (0x7ff, None));

    agent.expect_event("warning", "ready without NRI");

    let mut nri = socket.configure("");
    let app = planned(&agent, usual());
    app.make();
    let ContainerRequest { pod, container, .. } = message(&app);
    let mut others = vec![pod.clone().unwrap(); 149];
    for (number, other) in others.iter_mut().enumerate() {
        other.id = number.to_string();
        other.annotations.insert("filler".into(), "x".repeat(40 << 10));
    }
    let pods = others.drain(..75).collect();
    nri.synchronize(&SynchronizeRequest {
        pods,
        containers: container.into_iter().collect(),
        more: true,
    });
    assert_eq!((agent.metric("connected peer=\"nri\""), agent.containers().len()), (0, 0));
    others.extend(pod);
    nri.synchronize(&SynchronizeRequest { pods: others, containers: Vec::new(), more: false });
    agent.expect_metric("connected peer=\"nri\"", 1);
    app.expect("pids.max", 99);

    assert_eq!(nri.start(&mut planned(&agent, usual())).env.len(), 2);
    nri.link.request(TO_PLUGIN, "ValidateContainerAdjustment", &());
    assert_eq!(nri.link.reply::<()>().unwrap_err().code, 12);
    for event in
        ["RunPodSandbox", "CreateContainer", "StartContainer", "UpdateContainer", "StateChange"]
    {
        nri.link.request(TO_PLUGIN, event, &());
        assert_eq!(nri.link.reply(), Ok(()));
    }
}

fn events_work_in_their_old_and_new_forms() {
    let agent =
        Agent::with_policy("container: {memory: {max: 50%}, hugetlb: {2MB: 4Mi}, oomScoreAdj: 7}");
    let socket = NriSocket::open(&agent);
    for (earlier_drifts, version) in ["", "0.12.0"].into_iter().enumerate() {
        let (mut nri, mut app) = (socket.connect(version, &[]), planned(&agent, usual()));
        nri.tell("RunPodSandbox", &app);
        assert_eq!(agent.metric("pods"), 1);
        let adjustment = nri.create(&mut app).unwrap();
        assert_eq!(adjustment.linux.unwrap().oom_score_adj.unwrap().value, 7);
        nri.make(&app);
        assert_eq!(
            [app.read(files().memory), app.read(files().huge)],
            [32 * MI, 4 * MI].map(|n| n.to_string())
        );
        app.spawn();
        nri.tell("PostStartContainer", &app);

        if nri.mask > 0x7ff {
            nri.tell("UpdatePodSandbox", &app);
            nri.tell("PostUpdatePodSandbox", &app);
        }
        nri.update(&mut app, &with_memory(128));
        assert_eq!(app.read(files().memory), (64 * MI).to_string());
        app.assert_drift_count(earlier_drifts);

        app.exit();
        for event in ["StopContainer", "RemoveContainer", "StopPodSandbox", "RemovePodSandbox"] {
            nri.tell(event, &app);
        }
        app.parent().remove();
        agent.expect_nothing_tracked();
    }
    assert_eq!(agent.metric("late_containers_total"), 0);
    agent.assert_no_series("hook_requests_total result=\"invalid\"");
}

fn a_reply_claims_only_what_it_changes() {
    let agent = Agent::with_policy("container: {memory: {high: 48Mi}}");
    let mut nri = NriSocket::open(&agent).connect("", &[]);
    let only = |name: &str, bytes: i64| LinuxResources {
        unified: [(name.into(), bytes.to_string())].into(),
        ..Default::default()
    };
    // An earlier plugin has set the cpuset.
    let mut app = planned(&agent, Resources { cpuset_cpus: "1".into(), ..usual() });
    let linux = nri.start(&mut app).linux.unwrap();
    assert_eq!((linux.resources, linux.oom_score_adj), (Some(only("memory.high", 48 * MI)), None));

    agent.set_policy("p", Some("container: {memory: {swap: 128Mi}}"));
    let mut app = planned(&agent, usual());
    assert_eq!(
        nri.start(&mut app).linux.unwrap().resources,
        Some(only("memory.swap.max", 128 * MI))
    );
    assert_eq!(
        agent.expect_state(&app.id, "memory.swap.max", "enforced").actual,
        Some((128 * MI).to_string())
    );
    assert_eq!(nri.update(&mut app, &usual()), only("memory.swap.max", 128 * MI));
}

fn zeros_in_an_update_mean_unchanged() {
    let agent = Agent::start("");
    let (mut nri, mut app) = (NriSocket::open(&agent).connect("", &[]), planned(&agent, usual()));
    assert_eq!(nri.start(&mut app), ContainerAdjustment::default());
    agent.set_policy("p", Some("container: {cpu: {limit: 2}}"));
    app.expect(files().quota, 200_000);

    let edits =
        nri.update(&mut app, &Resources { cpuset_cpus: "1".into(), ..Resources::default() });
    assert_eq!((edits.memory, edits.cpu.unwrap().cpus), (None, String::new()));
    assert_eq!(
        [app.read("cpuset.cpus"), app.read(files().quota), app.read(files().memory)],
        [1, 200_000, 64 * MI].map(|n| n.to_string())
    );
    app.assert_drift_count(0);
    agent.set_policy("p", None);
    app.expect(files().quota, 50_000);
}

/// No write to a real cgroup can be held at will, so the file is a pipe in a plain folder.
fn a_write_that_blocks_holds_up_no_reply() {
    let agent = Agent::prepare("--observer inotify --cgroup-root /tmp/stuck");
    let limited = Resources { memory_limit_in_bytes: 64 * MI, ..Resources::default() };
    let mut apps = [planned(&agent, limited.clone()), planned(&agent, limited)];
    let [stuck, free] = apps.each_ref().map(|app| format!("/tmp/stuck{}/memory.max", app.cgroup.0));
    for app in &apps {
        fs::create_dir_all(format!("/tmp/stuck{}", app.cgroup.0)).unwrap();
    }
    fs::write("/tmp/stuck/cgroup.controllers", "memory").unwrap();
    fs::write(&free, "max").unwrap();
    nix::unistd::mkfifo(stuck.as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
    agent.launch(None);

    let mut nri = NriSocket::open(&agent).connect("", &[]);
    nri.create(&mut apps[0]).unwrap();
    nri.link.request(TO_PLUGIN, "StartContainer", &message(&apps[0]));
    fs::write(&stuck, "max").unwrap();
    nri.link.reply::<()>().unwrap();
    nri.create(&mut apps[1]).unwrap();
    nri.tell("StartContainer", &apps[1]);
    assert_eq!(fs::read_to_string(free).unwrap(), format!("{}\n", 64 * MI));
    // Only now does the first write go through.
    assert_eq!(fs::read_to_string(stuck).unwrap(), format!("{}\n", 64 * MI));
}

fn a_container_from_a_gap_is_caught_up() {
    let agent = Agent::with_policy("container: {unified: {pids.max: 99}}");
    let socket = NriSocket::open(&agent);
    let (mut nri, mut old) = (socket.connect("", &[]), planned(&agent, usual()));
    nri.start(&mut old);
    // Drift in the middle of a call gets a write. A call to the runtime would fail `reply`.
    nri.link.request(TO_PLUGIN, "CreateContainer", &message(&planned(&agent, usual())));
    old.assert_drift_count(0);
    nri.link.reply::<()>().unwrap();
    nri.tell("PostStartContainer", &old);

    drop(nri);
    expect_readiness(&agent, 503);
    let missed = planned(&agent, usual());
    missed.make();
    old.update_unannounced(&with_memory(96));
    let _nri = socket.connect("", &[&old, &missed]);
    missed.expect("pids.max", 99);
    expect_readiness(&agent, 200);
    old.expect(files().memory, 96 * MI);
    assert_eq!(
        [agent.metric("late_containers_total"), agent.metric("connected peer=\"nri\"")],
        [1, 1]
    );
    agent.assert_no_series(&format!("drift_total file=\"{}\"", files().memory));
}

fn only_one_of_the_proxy_and_nri_adjusts() {
    let agent = Agent::with_policy("container: {memory: {max: 50%}}, inject: {env: {A: b}}");
    let (mut nri, mut app) = (NriSocket::open(&agent).connect("", &[]), planned(&agent, usual()));
    app.hook(Hook::PreCreate);
    assert_eq!(nri.start(&mut app), ContainerAdjustment::default());
    assert_eq!(app.read(files().memory), (32 * MI).to_string());

    app.announce_update(&with_memory(128));
    let forwarded = app.resources().clone();
    assert_eq!(nri.update(&mut app, &forwarded), LinuxResources::default());
    assert_eq!(app.read(files().memory), (64 * MI).to_string());
    app.assert_drift_count(0);
}

fn direct_only_adjusts_nothing_but_can_refuse() {
    let agent = Agent::start("--nri-direct-only");
    agent.set_policy(
        "p",
        Some("failurePolicy: Fail, container: {memory: {max: 50%}}, inject: {env: {A: b}}"),
    );
    let (mut nri, mut app) = (NriSocket::open(&agent).connect("", &[]), planned(&agent, usual()));
    assert_eq!(nri.create(&mut app), Ok(ContainerAdjustment::default()));
    nri.make(&app);
    assert_eq!(app.read(files().memory), (32 * MI).to_string());
    nri.tell("PostStartContainer", &app);
    assert_eq!(nri.update(&mut app, &with_memory(128)), LinuxResources::default());
    assert_eq!(app.read(files().memory), (64 * MI).to_string());

    let refusal = nri.create(&mut planned(&agent, Resources::default())).unwrap_err();
    assert!(
        refusal.message.contains("policy/p cannot be met: memory.max is unresolved"),
        "{refusal:?}"
    );
}
