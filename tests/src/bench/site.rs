//! A node's worth of containers, for one subject to look after.

use std::{cell::Cell, fs, path::PathBuf};

use crate::harness::{Agent, Cgroup, Container, Driver, Hook, Pod, Resources, Runtime, usual};

pub const POLICIES: usize = 100;
/// The first so many containers are in a namespace of their own.
pub const LOUD: usize = 100;
/// Each container's files, with what is wanted of them and what a rival writes.
pub const FILES: [(&str, &str, &str); 6] = [
    ("cpu.weight", "20", "100"),
    ("cpu.max", "50000 100000", "max 100000"),
    ("memory.max", "67108864", "max"),
    ("memory.swap.max", "0", "max"),
    ("memory.high", "67108864", "max"),
    ("pids.max", "512", "max"),
];

pub struct Setting {
    pub path: PathBuf,
    pub wanted: &'static str,
    pub foreign: &'static str,
}

pub struct Site<'a> {
    pub agent: &'a Agent,
    pub containers: Vec<Container<'a>>,
    /// One file of every container, then the next file.
    pub settings: Vec<Setting>,
    turn: Cell<usize>,
}

/// Each selects one in a hundred pods.
pub fn write_policies(agent: &Agent) {
    let policy = |number| {
        let spec = format!(
            "selector: {{matchLabels: {{app: app-{number}}}}}, container: {{memory: {{high: 100%}}, unified: {{pids.max: 512}}}}"
        );
        Agent::policy_text(&format!("p{number}"), &spec)
    };
    fs::write(
        agent.policy_path("all"),
        (0..POLICIES).map(policy).collect::<Vec<_>>().join("---\n"),
    )
    .unwrap();
}

/// Starts a container with these values in its files, and with no process.
pub fn start<'a>(
    pod: &Pod<'a>,
    name: &str,
    resources: Resources,
    files: &[(&str, &str)],
) -> Container<'a> {
    let mut container = pod.container(name, resources, Runtime::default());
    container.hook(Hook::PreCreate);
    Cgroup::make(&container.cgroup.0);
    for (file, value) in files {
        container.write(file, value);
    }
    container.hook(Hook::PostStart);
    container
}

impl<'a> Site<'a> {
    /// Two containers a pod, named as under systemd. An agent that is not running only lends its folder.
    pub fn new(agent: &'a Agent, count: usize) -> Self {
        let mut containers = Vec::new();
        for number in 0..count / 2 {
            let mut pod = agent.unannounced_pod(&format!("web-{number}"), Driver::Systemd);
            pod.request.labels.insert("app".into(), format!("app-{}", number % POLICIES));
            pod.request.pod_meta.as_mut().unwrap().namespace =
                if number < LOUD / 2 { "loud" } else { "quiet" }.into();
            for name in ["app", "sidecar"] {
                let resources = Resources { oom_score_adj: 0, ..usual() };
                containers.push(start(
                    &pod,
                    name,
                    resources,
                    &FILES.map(|(file, wanted, _)| (file, wanted)),
                ));
            }
        }
        let of_file = |&(file, wanted, foreign)| {
            containers.iter().map(move |container| Setting {
                path: container.path(file),
                wanted,
                foreign,
            })
        };
        Self {
            agent,
            settings: FILES.iter().flat_map(of_file).collect(),
            containers,
            turn: Cell::new(0),
        }
    }

    /// For a baseline to read.
    pub fn list(&self) -> String {
        let path = self.agent.folder.join("list");
        let lines: Vec<_> = self
            .settings
            .iter()
            .map(|setting| format!("{} {}\n", setting.path.display(), setting.wanted))
            .collect();
        fs::write(&path, lines.concat()).unwrap();
        path.display().to_string()
    }

    /// Each setting has its turn before any has a second, so none is fought over. The files take turns too.
    pub fn next(&self) -> &Setting {
        let (turn, count) = (self.turn.replace(self.turn.get() + 1), self.containers.len());
        &self.settings[turn % FILES.len() * count + turn / FILES.len() % count]
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.agent.kill();
        for depth in 0..5 {
            for container in &self.containers {
                let cgroup = (0..depth).fold(container.cgroup.clone(), |cgroup, _| cgroup.parent());
                cgroup.remove();
            }
        }
    }
}
