//! The hook service: what its replies hold, and what bad requests cannot do.

use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt};

use cgwarden_proto::hooks::{ContainerResourceHookRequest, HugepageLimit, PodSandboxHookRequest};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::harness::{Agent, Cgroup, Driver, Hook, MI, Resources, Runtime, files, is_v2, usual};

super::scenarios! {
    every_call_gets_its_request_back,
    the_proxy_can_find_and_inspect_the_service,
    a_reply_changes_only_what_a_policy_sets,
    no_request_reaches_outside_its_pod,
    bad_values_leave_the_others_working,
    environments_are_neither_logged_nor_stored,
}

const HOOKS: [Hook; 5] =
    [Hook::PreCreate, Hook::PreStart, Hook::PostStart, Hook::PreUpdate, Hook::PostStop];

fn assert_echoed(
    agent: &Agent,
    pod: &PodSandboxHookRequest,
    container: &ContainerResourceHookRequest,
) {
    for reply in [agent.pod_starts(pod.clone()), agent.pod_stopped(pod.clone())] {
        assert_eq!((&reply.labels, &reply.annotations), (&pod.labels, &pod.annotations));
        assert_eq!((&reply.cgroup_parent, &reply.resources), (&pod.cgroup_parent, &pod.resources));
    }
    for hook in HOOKS {
        let reply = agent.container_hook(hook, container.clone()).unwrap();
        assert_eq!(
            (&reply.container_resources, &reply.container_envs),
            (&container.container_resources, &container.container_envs)
        );
        assert_eq!(
            (&reply.container_annotations, &reply.pod_cgroup_parent),
            (&container.container_annotations, &container.pod_cgroup_parent)
        );
    }
}

fn every_call_gets_its_request_back() {
    let agent = Agent::start("");
    assert_echoed(
        &agent,
        &PodSandboxHookRequest::default(),
        &ContainerResourceHookRequest::default(),
    );
    agent.expect_event("warning", "PreCreateContainer: the request names no pod");
    assert_eq!(agent.metric("hook_requests_total source=\"proxy\" result=\"invalid\""), 7);

    let broken: BTreeMap<_, _> =
        [("scheduling.koordinator.sh/resource-status".to_owned(), "{\"cpuset\":".to_owned())]
            .into();
    for class in ["LSE", "LSR", "LS", "BE", "SYSTEM", "none of these"] {
        let mut pod = agent.unannounced_pod("web", Driver::Cgroupfs);
        pod.request.labels.insert("koordinator.sh/qosClass".into(), class.into());
        (pod.request.annotations, pod.request.resources) = (broken.clone(), Some(usual()));
        let mut container = pod.container("app", usual(), Runtime::default()).request;
        (container.pod_annotations, container.container_annotations) =
            (broken.clone(), broken.clone());
        assert_echoed(&agent, &pod.request, &container);
    }
    assert_eq!(agent.metric("hook_requests_total result=\"ok\""), 6 * 7);
    assert_eq!(agent.http("/healthz").unwrap().0, 200);
}

fn the_proxy_can_find_and_inspect_the_service() {
    let agent = Agent::start("");
    let files: Vec<_> = fs::read_dir(agent.folder.join("hookserver.d"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let registration: serde_json::Value =
        serde_json::from_slice(&fs::read(&files[0]).unwrap()).unwrap();
    assert_eq!((files.len(), &registration["failure-policy"]), (1, &"Ignore".into()));
    let socket = fs::metadata(registration["remote-endpoint"].as_str().unwrap()).unwrap();
    assert_eq!(socket.permissions().mode(), 0o140_600);

    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let listed = agent.runtime.block_on(async {
        let mut client = ServerReflectionClient::new(agent.hook_channel());
        client
            .server_reflection_info(tokio_stream::once(request))
            .await
            .unwrap()
            .into_inner()
            .message()
            .await
            .unwrap()
    });
    assert!(format!("{listed:?}").contains("runtime.v1alpha1.RuntimeHookService"), "{listed:?}");
}

fn a_reply_changes_only_what_a_policy_sets() {
    let agent = Agent::with_policy("container: {cpu: {weight: 200, limit: 200m}}");
    let asked = Resources { oom_score_adj: 1000, cpuset_mems: "0".into(), ..usual() };
    let mut app = agent.pod("web").container("app", asked, Runtime::default());
    app.request.container_envs = [("A".into(), "x=y".into()), ("B".into(), String::new())].into();
    let mut expected = app.request.clone();
    expected.container_resources.as_mut().unwrap().cpu_quota = 20_000;

    let app = app.started();
    assert_eq!(app.request, expected);
    assert_eq!(app.read(files().weight), if is_v2() { "200" } else { "2048" });
}

fn no_request_reaches_outside_its_pod() {
    let agent =
        Agent::with_policy("container: {unified: {pids.max: 77}}, pod: {unified: {pids.max: 77}}");
    let (pod, other) = (
        agent.unannounced_pod("web", Driver::Cgroupfs),
        agent.unannounced_pod("other", Driver::Cgroupfs),
    );
    let system = Cgroup::make(&format!("/system{}.slice/sshd.service", agent.number));
    let neighbour = Cgroup::make(&other.cgroup.child("neighbour").0);
    let tier = pod.cgroup.parent();
    let climbing = format!("{}/../{}", pod.cgroup.0, other.cgroup.0.rsplit('/').next().unwrap());

    for parent in
        ["", "/", &tier.0, &tier.parent().0, &system.parent().0, &other.cgroup.0, &climbing]
    {
        for id in ["", ".", "..", "burstable", "sshd.service", "neighbour", "../../burstable"] {
            let mut request = pod.container("app", usual(), Runtime::default()).request;
            (request.pod_cgroup_parent, request.container_meta.as_mut().unwrap().id) =
                (parent.into(), id.into());
            for hook in [Hook::PostStart, Hook::PreUpdate] {
                agent.container_hook(hook, request.clone()).unwrap();
            }
        }
    }
    agent.expect_event("warning", "is not the cgroup of pod");
    agent.expect_event("warning", "is not a container id");
    agent.expect_state("neighbour", files().memory, "unresolved");
    pod.cgroup.expect("pids.max", 77);
    for cgroup in [&tier.parent(), &tier, &system.parent(), &system, &other.cgroup, &neighbour] {
        let limits = ["pids.max", files().memory, files().quota].map(|file| cgroup.read(file));
        assert_eq!(limits, ["max"; 3], "{cgroup:?}");
    }
    assert_eq!(pod.cgroup.read(files().memory), "max");
}

fn bad_values_leave_the_others_working() {
    let agent = Agent::start("");
    let mut app = agent.pod("web").container(
        "app",
        Resources { cpu_quota: 999, cpuset_cpus: "zero".into(), ..usual() },
        Runtime::default(),
    );
    let resources = app.request.container_resources.as_mut().unwrap();
    resources.hugepage_limits = vec![HugepageLimit { page_size: "16GB".into(), limit: 0 }];
    let keys = [
        ("../x", "1"),
        ("cgroup.procs", "1"),
        ("cgroup.kill", "1"),
        ("memory.hihg", "1"),
        ("pids.max", "99"),
    ];
    resources.unified.extend(keys.map(|(key, value)| (key.into(), value.into())));
    Cgroup::make(&app.cgroup.0);
    app.spawn();
    app.hook(Hook::PostStart);

    app.expect(files().memory, 64 * MI);
    app.expect("pids.max", 99);
    for (file, state, cause) in [
        (files().quota, "refused", "Invalid argument"),
        ("cpuset.cpus", "refused", "\"zero\" is not a list"),
        ("../x", "refused", "is a path"),
        ("cgroup.procs", "refused", "controls the cgroup itself"),
        ("cgroup.kill", "refused", "controls the cgroup itself"),
        ("memory.hihg", "refused", "did you mean memory.high?"),
        (&files().huge.replace("2MB", "16GB"), "unsupported", "no such file"),
    ] {
        let reason = agent.expect_state(&app.id, file, state).reason.unwrap();
        assert!(reason.contains(cause), "{file}: {reason}");
    }
    agent.expect_metric("settings_unenforced reason=\"refused\"", 6);
    agent.expect_event("warning", "cgroup.kill");
    assert_eq!(app.order("ping").unwrap(), "ok");
}

fn environments_are_neither_logged_nor_stored() {
    let agent = Agent::start("--log-level debug");
    let mut app = agent.pod("web").container("app", usual(), Runtime::default());
    app.request.container_envs.insert("PASSWORD".into(), "hunter2".into());
    app.request
        .pod_annotations
        .insert("kubectl.kubernetes.io/last-applied-configuration".into(), "hunter2".into());
    let app = app.started();
    app.assert_drift_count(0);
    agent.kill();

    let stored = fs::read_dir(agent.folder.join("state"))
        .unwrap()
        .flat_map(|file| fs::read(file.unwrap().path()).unwrap());
    let all = String::from_utf8_lossy(&stored.collect::<Vec<_>>()).into_owned() + &agent.log();
    assert!(all.contains(&app.id) && !all.contains("hunter2"));
}
