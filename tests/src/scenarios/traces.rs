//! Replays hook calls that were recorded from a real kubelet, proxy and containerd.

use std::collections::BTreeMap;

use cgwarden_proto::hooks::{ContainerResourceHookRequest, DESCRIPTORS, PodSandboxHookRequest};
use prost_reflect::{DescriptorPool, DynamicMessage};
use serde_json::Value;

use crate::harness::{Agent, Cgroup, Hook, Resources, Runtime, Workload, merge, until};

super::scenarios! {
    the_systemd_recording_replays needs V2,
    the_cgroupfs_recording_replays needs V2,
}

fn the_systemd_recording_replays() {
    replay(include_str!("../../fixtures/traces/systemd.jsonl"));
}

fn the_cgroupfs_recording_replays() {
    replay(include_str!("../../fixtures/traces/cgroupfs.jsonl"));
}

fn decode<T: prost::Message + Default>(name: &str, json: &Value) -> T {
    let descriptor = DescriptorPool::decode(DESCRIPTORS)
        .unwrap()
        .get_message_by_name(&format!("runtime.v1alpha1.{name}"));
    DynamicMessage::deserialize(descriptor.unwrap(), json).unwrap().transcode_to().unwrap()
}

/// The stand-in for everything that the recording leaves out.
struct Replay {
    agent: Agent,
    pods: BTreeMap<String, Cgroup>,
    /// By name, which is unique in the recordings.
    containers: BTreeMap<String, Running>,
    resizes: usize,
    foreign_writes: usize,
}

struct Running {
    id: String,
    cgroup: Cgroup,
    resources: Resources,
    workload: Option<Workload>,
}

fn replay(recording: &str) {
    let mut replay = Replay {
        agent: Agent::start(""),
        pods: BTreeMap::new(),
        containers: BTreeMap::new(),
        resizes: 0,
        foreign_writes: 0,
    };
    for line in recording.lines() {
        let call: Value = serde_json::from_str(line).unwrap();
        let pod = || decode::<PodSandboxHookRequest>("PodSandboxHookRequest", &call["request"]);
        let container = || {
            decode::<ContainerResourceHookRequest>("ContainerResourceHookRequest", &call["request"])
        };
        match call["method"].as_str().unwrap() {
            "PreRunPodSandboxHook" => replay.run_pod(pod(), &call["cgroups"]),
            "PreCreateContainerHook" => replay.create(container()),
            "PreStartContainerHook" => replay.start(container()),
            "PostStartContainerHook" => replay.started(&container(), &call["cgroups"]),
            "PreUpdateContainerResourcesHook" => replay.resize(container()),
            "PostStopContainerHook" => replay.stop(container()),
            "PostStopPodSandboxHook" => replay.stop_pod(pod()),
            method => panic!("no hook is called {method}"),
        }
    }

    let Replay { agent, pods, containers, resizes, foreign_writes } = replay;
    assert_eq!((containers.len(), resizes, foreign_writes), (7, 3, 8));
    pods.values().for_each(Cgroup::remove);
    agent.expect_nothing_tracked();
    agent.expect_metric("gc_total", 7);
    assert_eq!(
        (
            agent.metric("drift_total"),
            agent.metric("drift_total writer=\"tuner\" action=\"repaired\"")
        ),
        (8, 8)
    );
    assert_eq!(
        agent.metric("hook_requests_total result=\"ok\""),
        i64::try_from(recording.lines().count()).unwrap()
    );
    let kill = agent.expect_events("oom", 1).remove(0);
    assert!(kill["container"] == "hog" && kill["fatal"] == true, "{kill}");
    assert_eq!([agent.events("unenforced"), agent.events("contested")].concat(), [] as [Value; 0]);
}

fn name(request: &ContainerResourceHookRequest) -> String {
    request.container_meta.as_ref().unwrap().name.clone()
}

impl Replay {
    fn run_pod(&mut self, request: PodSandboxHookRequest, recorded: &Value) {
        let cgroup = Cgroup::make(&request.cgroup_parent);
        for (file, value) in recorded[&cgroup.0].as_object().unwrap() {
            cgroup.write(file, value.as_str().unwrap());
        }
        assert_eq!(self.agent.pod_starts(request.clone()).cgroup_parent, cgroup.0);
        self.pods.insert(request.pod_meta.unwrap().name, cgroup);
    }

    /// With no policy, a reply must leave the proxy's copy as it is.
    fn call(&self, hook: Hook, request: ContainerResourceHookRequest) -> Option<Resources> {
        let reply = self.agent.container_hook(hook, request.clone()).unwrap();
        let mut merged = request.container_resources.clone();
        if let Some((merged, reply)) = merged.as_mut().zip(reply.container_resources.as_ref()) {
            merge(merged, reply);
        }
        assert_eq!(
            (&merged, reply.container_envs),
            (&request.container_resources, request.container_envs)
        );
        merged
    }

    fn create(&mut self, request: ContainerResourceHookRequest) {
        // The init container has to finish before the next one is made.
        if name(&request) == "app" {
            self.exit("setup");
        }
        let (name, cgroup) = (name(&request), Cgroup(request.pod_cgroup_parent.clone()));
        let resources = self.call(Hook::PreCreate, request).unwrap();
        self.containers
            .insert(name, Running { id: String::new(), cgroup, resources, workload: None });
    }

    fn start(&mut self, request: ContainerResourceHookRequest) {
        self.call(Hook::PreStart, request.clone());
        let running = self.containers.get_mut(&name(&request)).unwrap();
        running.id = request.container_meta.unwrap().id;
        let under_systemd = running.cgroup.0.contains(".slice");
        let directory = if under_systemd {
            format!("cri-containerd-{}.scope", running.id)
        } else {
            running.id.clone()
        };
        running.cgroup = Cgroup::make(&running.cgroup.child(&directory).0);
        running.write(true);
        running.workload = Some(Workload::spawn(&running.cgroup, running.resources.oom_score_adj));
    }

    fn started(&self, request: &ContainerResourceHookRequest, recorded: &Value) {
        self.call(Hook::PostStart, request.clone());
        let running = &self.containers[&name(request)];
        self.wait_for_window(running);
        // What the real runtime wrote, and the huge pages that it did not.
        for (file, value) in recorded[&running.cgroup.0]
            .as_object()
            .unwrap()
            .iter()
            .filter(|(file, _)| !file.starts_with("hugetlb"))
        {
            assert_eq!(
                std::fs::read_to_string(running.cgroup.path(file)).unwrap().trim(),
                value.as_str().unwrap(),
                "{file}"
            );
        }
        assert_eq!(running.resources.hugepage_limits.len(), 2);
        for limit in &running.resources.hugepage_limits {
            for suffix in ["max", "rsvd.max"] {
                assert_eq!(
                    running.cgroup.read(&format!("hugetlb.{}.{suffix}", limit.page_size)),
                    limit.limit.to_string()
                );
            }
        }
    }

    fn resize(&mut self, request: ContainerResourceHookRequest) {
        if self.resizes == 0 {
            self.overwrite_and_expect_repair("50000", "67108864");
        }
        self.resizes += 1;
        let resources = self.call(Hook::PreUpdate, request);
        let app = self.containers.get_mut("app").unwrap();
        // The call after the proxy's restart has no resources. That resize set the limit back to 500m.
        app.resources =
            resources.unwrap_or_else(|| Resources { cpu_quota: 50_000, ..app.resources.clone() });
        app.write(false);
        if self.resizes == 2 {
            let app = &self.containers["app"];
            self.wait_for_window(app);
            assert_eq!(
                [app.cgroup.read("cpu.max"), app.cgroup.read("memory.max")],
                ["80000", "100663296"]
            );
        }
    }

    fn stop(&mut self, request: ContainerResourceHookRequest) {
        if self.foreign_writes == 4 {
            self.wait_for_window(&self.containers["app"]);
            self.overwrite_and_expect_repair("50000", "100663296");
        }
        self.exit(&name(&request));
        self.call(Hook::PostStop, request);
    }

    fn stop_pod(&mut self, request: PodSandboxHookRequest) {
        let name = request.pod_meta.as_ref().unwrap().name.clone();
        if let Some(workload) = self
            .containers
            .get_mut("hog")
            .and_then(|hog| hog.workload.as_mut())
            .filter(|_| name == "hog")
        {
            assert_eq!(workload.order("take 64"), None);
            self.exit("hog");
        }
        self.agent.pod_stopped(request);
        self.pods[&name].remove();
    }

    fn exit(&mut self, name: &str) {
        let running = self.containers.get_mut(name).unwrap();
        running.workload = None;
        running.cgroup.remove();
    }

    fn wait_for_window(&self, running: &Running) {
        until("the window to close", || {
            self.agent.explain(&running.id).settings.iter().all(|setting| setting.window.is_none())
        });
    }

    fn overwrite_and_expect_repair(&mut self, quota: &str, memory: &str) {
        self.agent.expect_events("drift", self.foreign_writes);
        for (name, file, wanted) in [
            ("app", "cpu.max", quota),
            ("app", "memory.max", memory),
            ("logs", "memory.swap.max", "0"),
            ("db", "hugetlb.2MB.max", "8388608"),
        ] {
            let cgroup = &self.containers[name].cgroup;
            assert_eq!(cgroup.read(file), wanted);
            cgroup.overwrite(file, "max");
            cgroup.expect(file, wanted);
            self.foreign_writes += 1;
        }
        self.agent.expect_events("drift", self.foreign_writes);
    }
}

impl Running {
    fn write(&self, is_new: bool) {
        Runtime::write_systemd_defaults(&self.cgroup, is_new);
        Runtime::default().apply(&self.cgroup, &self.resources);
    }
}
