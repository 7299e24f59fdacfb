//! The hook round trip, over a temporary folder that stands in for the cgroup tree.

use std::{fs, path::Path, thread, time::Duration};

use cgwarden_proto::hooks::{ContainerMetadata, ContainerResourceHookRequest, PodSandboxMetadata};
use tonic::transport::{Channel, Endpoint};

use super::{
    baselines::Helper,
    probe::{now, since},
    site::{FILES, POLICIES, write_policies},
    table::{self, compare, distribution, percentile},
};
use crate::harness::{Agent, Hook, MI, Resources, wait_for};

const LIFE: [Hook; 5] =
    [Hook::PreCreate, Hook::PreStart, Hook::PostStart, Hook::PreUpdate, Hook::PostStop];
const LIVES: usize = 1000;

struct Subject<'a> {
    /// For the echo server, one that only lends its folder.
    agent: &'a Agent,
    channel: Channel,
    /// In the order of [`LIFE`].
    times: [Vec<Duration>; 5],
}

pub fn run() {
    table::start("Over a temporary folder");
    let mut agents = [(); 3].map(|()| Agent::over_plain_folder());
    agents[2].flags.push("--max-containers=20000".into());
    let socket = agents[0].folder.join("hooks.sock").display().to_string();
    let _echo = Helper::start(&["echo", &socket], Path::new("/dev/null"));
    let endpoint = Endpoint::try_from(format!("unix://{socket}")).unwrap();
    let channel = wait_for("the echo server", || agents[0].runtime.block_on(endpoint.connect()));
    let mut subjects = vec![Subject { agent: &agents[0], channel, times: Default::default() }];
    for (agent, count) in agents[1..].iter().zip([250, 10_000]) {
        write_policies(agent);
        agent.launch(None);
        let mut subject =
            Subject { agent, channel: agent.hook_channel(), times: Default::default() };
        (0..count).for_each(|number| subject.live(number / 2, number, 3));
        subjects.push(Subject { times: Default::default(), ..subject });
    }
    for life in 0..LIVES {
        for subject in &mut subjects {
            subject.live(life % 125, 10_000 + life, LIFE.len());
        }
    }
    assert_eq!(
        agents[1].metric("hook_requests_total"),
        agents[1].metric("hook_requests_total result=\"ok\"")
    );
    agents[1].expect_metric("containers", 250);

    let [echo, few, many] = [0, 1, 2].map(|index| subjects[index].times.concat());
    distribution("Hook round trip", &few, ("echo server", &echo), [Some(2.0), Some(3.0)]);
    for (index, hook) in LIFE.iter().enumerate() {
        compare(
            &format!("{hook:?} alone, p50"),
            percentile(&subjects[1].times[index], 50),
            ("echo server", percentile(&subjects[0].times[index], 50)),
            None,
        );
    }
    compare(
        "10,000 containers: hook, p50",
        percentile(&many, 50),
        ("250", percentile(&few, 50)),
        Some(1.2),
    );
}

impl Subject<'_> {
    /// The first `steps` of one container's life.
    fn live(&mut self, pod: usize, container: usize, steps: usize) {
        let mut request = request(pod, container);
        let pod_directory = self.agent.folder.join(format!("cgroup{}", request.pod_cgroup_parent));
        let directory = pod_directory.join(format!("cri-containerd-{container:064x}.scope"));
        if !pod_directory.exists() {
            make(&pod_directory);
        }
        for (hook, times) in LIFE.into_iter().zip(&mut self.times).take(steps) {
            match hook {
                Hook::PostStart => make(&directory),
                Hook::PostStop => fs::remove_dir_all(&directory).unwrap(),
                _ => {}
            }
            let sent = request.clone();
            thread::sleep(Duration::from_millis(1));
            let started = now();
            let reply = self.agent.call(&self.channel, hook, sent).unwrap();
            times.push(since(started));
            request.container_resources = reply.container_resources;
        }
    }
}

fn make(directory: &Path) {
    fs::create_dir_all(directory).unwrap();
    for (file, wanted, _) in FILES {
        fs::write(directory.join(file), wanted).unwrap();
    }
}

/// About 2 KB, like those that kubelet sends.
fn request(pod: usize, container: usize) -> ContainerResourceHookRequest {
    let (uid, name) = (format!("{pod:08x}-811c-4da9-aa3c-d1f42ef404c9"), format!("web-{pod}"));
    let filler = |prefix: &str, count| {
        (0..count).map(|index| (format!("{prefix}-{index}"), "0123456789".repeat(3))).collect()
    };
    let mut request = ContainerResourceHookRequest {
        pod_cgroup_parent: format!(
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
            uid.replace('-', "_")
        ),
        pod_meta: Some(PodSandboxMetadata { name, uid, namespace: "shop".into(), attempt: 0 }),
        container_meta: Some(ContainerMetadata {
            name: format!("app-{container}"),
            attempt: 0,
            id: format!("{container:064x}"),
        }),
        container_resources: Some(Resources {
            cpu_period: 100_000,
            cpu_quota: 50_000,
            cpu_shares: 512,
            memory_limit_in_bytes: 64 * MI,
            unified: [("memory.swap.max".into(), "0".into())].into(),
            ..Resources::default()
        }),
        pod_labels: filler("example.com/label", 6),
        pod_annotations: filler("example.com/annotation", 6),
        container_annotations: filler("io.kubernetes.container", 6),
        container_envs: filler("SERVICE_PORT", 12),
        ..Default::default()
    };
    request.pod_labels.insert("app".into(), format!("app-{}", pod % POLICIES));
    request
}
