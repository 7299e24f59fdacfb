//! Takes a container through its life cycle, calling the agent's hooks as the hook proxy does.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    ops::Deref,
    os::fd::AsFd,
    process::{Child, Command, Stdio},
};

use cgwarden_proto::hooks::{ContainerMetadata, ContainerResourceHookRequest};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tonic::Status;

use super::{
    Agent, Cgroup, Driver, Hook, Pod, Resources, Runtime, files, merge, pod::unique,
    runtime::overlay,
};

pub struct Container<'a> {
    agent: &'a Agent,
    pub id: String,
    pub cgroup: Cgroup,
    /// The proxy's copy of the container, which each hook call repeats.
    pub request: ContainerResourceHookRequest,
    runtime: Runtime,
    driver: Driver,
    pub workload: Option<Workload>,
}

impl<'a> Pod<'a> {
    /// Describes a new container. No hook is called and no cgroup is created yet.
    pub fn container(&self, name: &str, resources: Resources, runtime: Runtime) -> Container<'a> {
        let id = format!("{:08x}", unique().wrapping_mul(0x9e37_79b1)).repeat(8);
        let directory = match self.driver {
            Driver::Systemd => format!("{}{id}.scope", runtime.prefixes.0),
            Driver::Cgroupfs => format!("{}{id}", runtime.prefixes.1),
        };
        let request = ContainerResourceHookRequest {
            pod_meta: self.request.pod_meta.clone(),
            container_meta: Some(ContainerMetadata {
                name: name.into(),
                attempt: 0,
                id: id.clone(),
            }),
            container_resources: Some(resources),
            pod_labels: self.request.labels.clone(),
            pod_annotations: self.request.annotations.clone(),
            pod_cgroup_parent: self.request.cgroup_parent.clone(),
            ..Default::default()
        };
        Container {
            agent: self.agent,
            id,
            cgroup: self.cgroup.child(&directory),
            request,
            runtime,
            driver: self.driver,
            workload: None,
        }
    }
}

impl Deref for Container<'_> {
    type Target = Cgroup;

    fn deref(&self) -> &Cgroup {
        &self.cgroup
    }
}

impl Container<'_> {
    pub fn resources(&self) -> &Resources {
        self.request.container_resources.as_ref().unwrap()
    }

    /// Calls a hook, and merges the reply as the proxy does. If the agent is down, it does nothing.
    pub fn try_hook(&mut self, hook: Hook) -> Result<(), Status> {
        if !self.agent.is_running() {
            return Ok(());
        }
        let mut request = self.request.clone();
        if hook == Hook::PreCreate {
            request.container_meta.as_mut().unwrap().id.clear();
        }
        let reply = self.agent.container_hook(hook, request)?;
        if let (Some(cached), Some(reply)) =
            (&mut self.request.container_resources, &reply.container_resources)
        {
            merge(cached, reply);
        }
        self.request.container_annotations.extend(reply.container_annotations);
        if !reply.container_envs.is_empty() {
            self.request.container_envs = reply.container_envs;
        }
        Ok(())
    }

    pub fn hook(&mut self, hook: Hook) {
        self.try_hook(hook).unwrap();
    }

    /// Starts the container with every hook, and waits until the agent has verified its settings.
    pub fn started(mut self) -> Self {
        self.hook(Hook::PreCreate);
        self.hook(Hook::PreStart);
        self.make();
        self.spawn();
        self.hook(Hook::PostStart);
        if self.agent.is_running() {
            self.wait_for_window();
        }
        self
    }

    pub fn wait_for_window(&self) {
        super::until("the window to close", || {
            let settings = self.agent.explain(&self.id).settings;
            settings.iter().all(|setting| setting.window.is_none() && setting.state != "pending")
        });
    }

    /// Returns the cgroup that holds the processes.
    pub fn inner(&self) -> Cgroup {
        if self.runtime.nests { self.child(self.runtime.subgroup) } else { self.cgroup.clone() }
    }

    /// Makes the cgroup, and writes the runtime's values.
    pub fn make(&self) {
        Cgroup::make(&self.inner().0);
        self.rewrite(true);
    }

    pub fn rewrite(&self, is_new: bool) {
        if self.driver == Driver::Systemd {
            Runtime::write_systemd_defaults(&self.cgroup, is_new);
        }
        self.write_update(self.resources());
    }

    /// Writes only the values that an update names.
    pub fn write_update(&self, update: &Resources) {
        let mut for_scope = update.clone();
        // crun sets its scope's limits through systemd, which has no cpusets on cgroup v1. Before
        // 1.11, crun does not write the scope's cpuset directly either.
        if self.runtime.nests && !super::is_v2() {
            (for_scope.cpuset_cpus, for_scope.cpuset_mems) = Default::default();
        }
        self.runtime.apply(&self.cgroup, &for_scope);
        if self.runtime.nests {
            self.runtime.apply(&self.inner(), update);
        }
    }

    pub fn spawn(&mut self) {
        self.workload = Some(Workload::spawn(&self.inner(), self.resources().oom_score_adj));
    }

    pub fn order(&mut self, order: &str) -> Option<String> {
        self.workload.as_mut().unwrap().order(order)
    }

    /// Fills the page cache by reading this many MiB of a file that no other container has read.
    pub fn read_file(&mut self, mebibytes: u64) -> Option<String> {
        let path = format!("/data/{}", self.id);
        fs::File::create(&path).unwrap().set_len(mebibytes << 20).unwrap();
        self.order(&format!("dd if={path} of=/dev/null bs=64k"))
    }

    /// Calls the hook for an update, and stops before the runtime writes anything.
    pub fn announce_update(&mut self, update: &Resources) {
        overlay(self.request.container_resources.as_mut().unwrap(), update);
        self.hook(Hook::PreUpdate);
    }

    pub fn update(&mut self, update: &Resources) {
        self.announce_update(update);
        self.rewrite(false);
    }

    /// Updates the container as a restarted proxy does, with a hook that has no cgroup and no resources.
    pub fn update_blindly(&mut self, update: &Resources) {
        let request = ContainerResourceHookRequest {
            container_resources: None,
            pod_cgroup_parent: String::new(),
            ..self.request.clone()
        };
        assert_eq!(
            self.agent.container_hook(Hook::PreUpdate, request).unwrap().container_resources,
            None
        );
        self.update_unannounced(update);
    }

    /// Updates the container without calling any hook.
    pub fn update_unannounced(&mut self, update: &Resources) {
        overlay(self.request.container_resources.as_mut().unwrap(), update);
        self.rewrite(false);
    }

    /// Ends the container's processes and removes its cgroup, without calling any hook.
    pub fn exit(&mut self) {
        self.workload = None;
        self.inner().remove();
        self.cgroup.remove();
    }

    /// Checks that the agent has reported exactly `earlier` drift events.
    ///
    /// It causes one more and waits for that, so that an event still on its way is counted too.
    #[track_caller]
    pub fn assert_drift_count(&self, earlier: usize) {
        super::until("the last change to be verified", || {
            self.agent.explain(&self.id).settings.iter().all(|setting| setting.state != "pending")
        });
        let inner = self.inner();
        let quota = inner.read(files().quota);
        inner.overwrite(files().quota, 7000);
        inner.expect(files().quota, quota);
        let events = self.agent.expect_events("drift", earlier + 1);
        assert!(events[earlier]["found"].as_str().unwrap().starts_with("7000"), "{events:#?}");
    }
}

/// A process that obeys orders. It is killed when this is dropped.
pub struct Workload(Child);

impl Workload {
    pub fn spawn(cgroup: &Cgroup, oom_score_adj: i64) -> Self {
        let child = Command::new("/bin/workload")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        fs::write(format!("/proc/{}/oom_score_adj", child.id()), oom_score_adj.to_string())
            .unwrap();
        cgroup.add_process(child.id());
        Self(child)
    }

    /// Starts processes outside any pod, for the OOM killer to pick instead of the agent or the scenario.
    ///
    /// When the node runs out of memory, the kernel sometimes kills a second time before the first
    /// victim's memory is free.
    pub fn decoys() -> [Self; 3] {
        [(); 3].map(|()| Self::spawn(&Cgroup::make("/decoys"), 500))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Sends an order, and does not wait for the answer.
    pub fn send(&mut self, order: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{order}").unwrap();
    }

    /// Sends an order. Returns the process's answer, or `None` if the process died.
    pub fn order(&mut self, order: &str) -> Option<String> {
        writeln!(self.0.stdin.as_mut()?, "{order}").ok()?;
        let answers = self.0.stdout.as_mut()?;
        let timeout = PollTimeout::try_from(super::patience()).unwrap();
        let ready = poll(&mut [PollFd::new(answers.as_fd(), PollFlags::POLLIN)], timeout);
        assert_ne!(ready, Ok(0), "the workload has stalled in `{order}`");
        BufReader::new(answers).lines().next()?.ok()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
