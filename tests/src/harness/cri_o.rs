//! Plays CRI-O towards the agent, over NRI and CRI. The behaviour follows CRI-O's source, from 1.30 to 1.36.

use std::collections::BTreeMap;

use super::{
    Agent, Cgroup, Container, Cri, Driver, NriSocket, Pod, Resources, Runtime, is_v2, nri::Nri,
    runtime::overlay,
};

pub struct CriO {
    /// The minor version.
    minor: u32,
    socket: NriSocket,
    /// This is `None` while the agent is not connected.
    nri: Option<Nri>,
    pub cri: Cri,
    /// The resources in each container's `config.json`, which no update changes.
    on_disk: BTreeMap<String, Resources>,
}

impl CriO {
    const NAME: &str = "cri-o";

    /// Opens the sockets. The agent need not run yet.
    pub fn serve(agent: &Agent, minor: u32) -> Self {
        let cri = Cri::serve_as(Self::NAME, &agent.folder.join("cri.sock"));
        let socket = NriSocket::open(agent).named(Self::NAME);
        Self { minor, socket, nri: None, cri, on_disk: BTreeMap::new() }
    }

    /// Accepts the agent's NRI plugin, and reports these containers as running.
    pub fn connect(&mut self, running: &[&Container<'_>]) {
        self.nri = Some(self.socket.connect("", running));
    }

    /// Goes on without the plugin, as after the agent's end.
    pub fn disconnect(&mut self) {
        self.nri = None;
    }

    /// Loses every update of a container, because CRI-O only keeps those in memory. The cgroup stays as it is.
    pub fn restart(&mut self, container: &mut Container<'_>) {
        self.disconnect();
        container.request.container_resources = Some(self.on_disk[&container.id].clone());
        self.cri.store(container);
    }

    /// Starts the container `app`. `start_hook` runs where CRI-O's high-performance hooks do.
    pub fn run_with_hook<'a>(
        &mut self,
        pod: &Pod<'a>,
        resources: Resources,
        start_hook: impl FnOnce(&Container<'_>),
    ) -> Container<'a> {
        let crun = Runtime { prefixes: ("crio-", "crio-"), nests: true, ..Runtime::default() };
        let mut container = pod.container("app", resources, crun);
        if let Some(nri) = &mut self.nri {
            nri.create(&mut container).unwrap();
        }
        let suffix = if pod.driver == Driver::Systemd { ".scope" } else { "" };
        Cgroup::make(&pod.cgroup.child(&format!("crio-conmon-{}{suffix}", container.id)).0);
        // Unlike containerd, CRI-O has the runtime make the cgroup when the container is created.
        container.make();
        self.on_disk.insert(container.id.clone(), container.resources().clone());
        self.cri.store(&container);
        self.tell("PostCreateContainer", &container);
        self.tell("StartContainer", &container);
        start_hook(&container);
        container.spawn();
        self.finish("PostStartContainer", &container);
        container
    }

    pub fn run<'a>(&mut self, pod: &Pod<'a>, resources: Resources) -> Container<'a> {
        self.run_with_hook(pod, resources, |_| {})
    }

    /// Runs an update from kubelet, and returns CRI-O's error if it refuses that.
    pub fn update(
        &mut self,
        container: &mut Container<'_>,
        update: &Resources,
    ) -> Result<(), String> {
        let mut update = update.clone();
        if let Some(nri) = &mut self.nri {
            let edits = nri.ask_to_update(container, &update);
            overlay(&mut update, &super::nri::to_resources(edits));
        }
        let (limit, file) = (
            update.memory_limit_in_bytes,
            if is_v2() { "memory.current" } else { "memory.usage_in_bytes" },
        );
        let usage: i64 = container.read(file).parse().unwrap();
        if self.minor >= 33 && (1..usage).contains(&limit) {
            return Err(format!("the limit of {limit} is below the usage of {usage}"));
        }
        update.memory_swap_limit_in_bytes = limit;
        if self.minor <= 35 {
            update.unified.clear();
        }
        container.write_update(&update);
        overlay(container.request.container_resources.as_mut().unwrap(), &update);
        self.cri.store(container);
        self.finish("PostUpdateContainer", container);
        Ok(())
    }

    fn tell(&mut self, event: &str, container: &Container<'_>) {
        if let Some(nri) = &mut self.nri {
            nri.tell(event, container);
        }
    }

    fn finish(&mut self, event: &str, container: &Container<'_>) {
        if let Some(nri) = &mut self.nri {
            nri.tell(event, container);
            container.wait_for_window();
        }
    }
}
