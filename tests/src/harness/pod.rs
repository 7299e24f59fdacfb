//! Plays kubelet's part, which is to create and remove a pod's cgroup.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering},
};

use super::{files, is_v2};

use cgwarden_proto::hooks::{PodSandboxHookRequest, PodSandboxMetadata};

use super::{Agent, Cgroup, Container, Resources, Runtime};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Systemd,
    Cgroupfs,
}

pub struct Pod<'a> {
    pub agent: &'a Agent,
    pub cgroup: Cgroup,
    pub driver: Driver,
    pub request: PodSandboxHookRequest,
}

/// Returns a number that no other pod or container in this guest has.
pub(super) fn unique() -> u32 {
    static NUMBERS: AtomicU32 = AtomicU32::new(1);
    NUMBERS.fetch_add(1, Ordering::Relaxed)
}

impl Agent {
    /// Starts a burstable pod in the namespace `shop`, with its name as the label `app`.
    pub fn pod(&self, name: &str) -> Pod<'_> {
        let pod = self.unannounced_pod(name, Driver::Systemd);
        self.pod_starts(pod.request.clone());
        pod
    }

    /// Makes a pod's cgroup under a kubelet cgroup root of this scenario's own, and calls no hook.
    pub fn unannounced_pod(&self, name: &str, driver: Driver) -> Pod<'_> {
        self.pod_with_uid(name, format!("{:08x}-811c-4da9-aa3c-d1f42ef404c9", unique()), driver)
    }

    /// Makes a pod for one container with these resources, with the values that kubelet gives the
    /// pod and its tier. It calls no hook.
    pub fn limited_pod(&self, name: &str, resources: &Resources) -> Pod<'_> {
        let pod = self.unannounced_pod(name, Driver::Systemd);
        pod.cgroup.parent().write(files().weight, if is_v2() { 39 } else { 1024 });
        pod.try_resize(resources).unwrap();
        pod
    }

    /// Starts the container `app` with the usual resources, in a [`Self::limited_pod`] of that size.
    pub fn usual_pod_and_app(&self, name: &str) -> (Pod<'_>, Container<'_>) {
        let pod = self.limited_pod(name, &super::usual());
        let app = pod.run("app", super::usual());
        (pod, app)
    }

    pub fn pod_with_uid(&self, name: &str, uid: String, driver: Driver) -> Pod<'_> {
        let root = format!("node{}", self.number);
        let path = match driver {
            Driver::Cgroupfs => format!("/{root}/kubepods/burstable/pod{uid}"),
            Driver::Systemd => {
                let tier = format!("{root}-kubepods-burstable");
                format!(
                    "/{root}.slice/{root}-kubepods.slice/{tier}.slice/{tier}-pod{}.slice",
                    uid.replace('-', "_")
                )
            }
        };
        let request = PodSandboxHookRequest {
            pod_meta: Some(PodSandboxMetadata {
                name: name.into(),
                uid,
                namespace: "shop".into(),
                attempt: 0,
            }),
            labels: [("app".into(), name.into())].into(),
            cgroup_parent: path.clone(),
            ..Default::default()
        };
        Pod { agent: self, cgroup: Cgroup::make(&path), driver, request }
    }
}

impl<'a> Pod<'a> {
    /// Starts a container with a process in it, through containerd and runc.
    pub fn run(&self, name: &str, resources: Resources) -> Container<'a> {
        self.container(name, resources, Runtime::default()).started()
    }

    /// Writes a pod's weight, quota and memory limit as kubelet does, up to the first refusal.
    pub fn try_resize(&self, resources: &Resources) -> io::Result<()> {
        let shares = resources.cpu_shares;
        let weight = if is_v2() { (Runtime::default().weight)(shares) } else { shares };
        self.cgroup.try_write(files().weight, weight)?;
        let quota = resources.cpu_quota;
        self.cgroup.try_write(
            files().quota,
            if quota < 0 { files().max.into() } else { quota.to_string() },
        )?;
        self.cgroup.try_write(files().memory, resources.memory_limit_in_bytes)
    }

    /// Stops the sandbox, and removes the cgroup.
    pub fn delete(self) {
        self.agent.pod_stopped(self.request);
        self.cgroup.remove();
    }
}
