//! A real pod with one container, called `app`.

use std::{fs, time::SystemTime};

use serde_json::{Value, json};

use super::cluster::{agent_address, cgwarden, events, get, send, sh, try_send, try_sh};
use crate::harness::{Cgroup, files, http, is_v2, until, until_eq, wait_for};

const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Pod {
    pub name: String,
    /// The container's own directory, and the one that holds its processes. Only crun's differ.
    pub scope: Cgroup,
    pub inner: Cgroup,
    uid: String,
}

impl Pod {
    /// It requests 100m and 32Mi, is limited to 500m and 64Mi, and runs `script` before it idles.
    pub fn manifest(name: &str, app: &str, script: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": app}},
            "spec": {
                "nodeName": "node",
                "hostNetwork": true,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "app",
                    "image": "workload:1",
                    "command": ["sh", "-c", format!("cd /sys/fs/cgroup; {script}\necho done; exec sleep 1000000")],
                    "resources": {"requests": {"cpu": "100m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "64Mi"}},
                }],
            },
        })
    }

    pub fn run(name: &str, app: &str, script: &str) -> Self {
        Self::start(&Self::manifest(name, app, script))
    }

    pub fn start(manifest: &Value) -> Self {
        Self::submit(manifest);
        Self::running(manifest)
    }

    pub fn submit(manifest: &Value) {
        // The first pod has to wait for its namespace's service account.
        wait_for("the pod to be admitted", || try_send(&format!("POST {PODS}"), manifest));
    }

    /// Waits for one that was submitted.
    pub fn running(manifest: &Value) -> Self {
        let name = manifest["metadata"]["name"].as_str().unwrap().to_owned();
        let object = wait_for("the pod to run", || {
            let object = get(&format!("{PODS}/{name}"));
            assert!(
                object["status"]["phase"] != "Failed",
                "{name} has failed: {}",
                object["status"]
            );
            let runs = object["status"]["containerStatuses"][0]["state"]["running"].is_object();
            if runs { Ok(object) } else { Err(object["status"].to_string()) }
        });
        let scope = Self::scope_of(&object);
        let inner =
            Some(scope.child("container")).filter(Cgroup::exists).unwrap_or_else(|| scope.clone());
        Self { name, scope, inner, uid: object["metadata"]["uid"].as_str().unwrap().into() }
    }

    /// Finds the cgroup of the first container of a running Pod object.
    pub fn scope_of(object: &Value) -> Cgroup {
        Self::scope_with_status(&object["status"]["containerStatuses"][0])
    }

    /// Finds the cgroup of the running container that has this status.
    pub fn scope_with_status(status: &Value) -> Cgroup {
        let id = status["containerID"].as_str().unwrap().rsplit('/').next().unwrap();
        let root = if is_v2() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/memory" };
        let found = wait_for("its cgroup", || {
            try_sh(&format!("find {root}/kube* -type d -name '*{id}*' | grep ."))
        });
        Cgroup(found.trim_start_matches(root).into())
    }

    /// The lines that its script printed.
    pub fn output(&self) -> Vec<String> {
        self.output_of(0)
    }

    /// Returns when the runtime logged the container's first line.
    pub fn time_of_first_output(&self) -> SystemTime {
        self.output();
        let log = fs::read_to_string(self.log_path(0)).unwrap();
        humantime::parse_rfc3339(log.split(' ').next().unwrap()).unwrap()
    }

    fn log_path(&self, restarts: u32) -> String {
        format!("/var/log/pods/default_{}_{}/app/{restarts}.log", self.name, self.uid)
    }

    /// The lines that its script printed after so many restarts.
    pub fn output_of(&self, restarts: u32) -> Vec<String> {
        wait_for("the script to end", || {
            let log = fs::read_to_string(self.log_path(restarts)).unwrap();
            let printed = log.lines().filter_map(|line| line.split_once(" stdout F "));
            let mut lines: Vec<_> = printed.map(|(_, text)| text.to_owned()).collect();
            if lines.pop_if(|last| last == "done").is_some() { Ok(lines) } else { Err(log) }
        })
    }

    /// Waits until each file reads so, on both levels.
    #[track_caller]
    pub fn expect(&self, files: &[(&str, &dyn ToString)]) {
        for (file, value) in files {
            self.scope.expect(file, value.to_string());
            self.inner.expect(file, value.to_string());
        }
    }

    pub fn patch(&self, patch: &Value) {
        send(&format!("PATCH {PODS}/{}", self.name), patch);
    }

    /// Changes its limits in place, and waits until kubelet and the agent are done with that.
    pub fn resize(&self, cpu: &str, memory: &str) {
        let resize = json!({"spec": {"containers": [{"name": "app", "resources": {"limits": {"cpu": cpu, "memory": memory}}}]}});
        send(&format!("PATCH {PODS}/{}/resize", self.name), &resize);
        let generation = get(&format!("{PODS}/{}", self.name))["metadata"]["generation"].clone();
        wait_for("the resize", || {
            let status = get(&format!("{PODS}/{}", self.name))["status"].take();
            let is_over = status["observedGeneration"] == generation
                && !status["conditions"].to_string().contains("PodResize");
            if is_over { Ok(()) } else { Err(status.to_string()) }
        });
        self.settle();
    }

    /// Waits until the agent has verified the container outside any window.
    pub fn settle(&self) {
        until("the agent to settle", || {
            let settings = self.settings();
            !settings.is_empty()
                && settings
                    .iter()
                    .all(|setting| setting["window"].is_null() && setting["state"] != "pending")
        });
    }

    fn settings(&self) -> Vec<Value> {
        let explained: Value =
            serde_json::from_str(&cgwarden(&format!("explain -o json default/{}/app", self.name)))
                .unwrap_or_default();
        explained["settings"].as_array().cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn expect_state(&self, file: &str, state: &str) {
        until_eq(file, &json!(state), || {
            let setting = self.settings().into_iter().find(|setting| setting["file"] == file);
            setting.unwrap_or_default()["state"].clone()
        });
    }

    /// The history also has the events of earlier pods with this name, which are left out.
    pub fn events(&self, kind: &str) -> Vec<Value> {
        let mut named = events(&format!("--type {kind} default/{}", self.name));
        named.retain(|event| event["uid"].as_str().is_none_or(|uid| uid == self.uid));
        named
    }

    /// Checks that nothing has counted as drift, by causing one drift and waiting for it.
    #[track_caller]
    pub fn assert_no_drift(&self) {
        let has_drifted = || self.events("drift").iter().any(|event| event["found"] == "777");
        // The static CPU manager updates each new container once, and a write in that window is no drift.
        for _ in 0..2 {
            let updates = count_updates();
            self.settle();
            let weight = self.inner.read(files().weight);
            self.inner.write(files().weight, 777);
            self.inner.expect(files().weight, weight);
            until("the drift event, or an update", || has_drifted() || count_updates() > updates);
            if has_drifted() {
                break;
            }
            println!("kubelet has updated a container of {} meanwhile", self.name);
        }
        let drifts = self.events("drift");
        assert!(drifts.len() == 1 && drifts[0]["writer"]["comm"] == "node", "{drifts:#?}");
    }

    pub fn unit(&self) -> &str {
        self.scope.0.rsplit('/').next().unwrap()
    }

    /// Waits until its unit has a property, given as `systemctl show` prints it.
    #[track_caller]
    pub fn expect_property(&self, property: &str) {
        let show = format!(
            "systemctl show --property {} {}",
            property.split('=').next().unwrap(),
            self.unit()
        );
        until_eq("the unit's property", &property, || sh(&show));
    }
}

/// Returns how many calls about updates of containers the agent has answered.
fn count_updates() -> u64 {
    let scrape = || http(&agent_address(), "GET /metrics", "text/plain", "").ok_or(());
    let (_, metrics) = wait_for("the metrics", scrape);
    let of_updates = |line: &&str| {
        line.starts_with("cgwarden_hook_requests_total") && line.contains("UpdateContainer")
    };
    metrics
        .lines()
        .filter(of_updates)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

impl Drop for Pod {
    fn drop(&mut self) {
        // A scenario may have failed with the API server stopped.
        let _ = try_send(&format!("DELETE {PODS}/{}", self.name), &json!({}));
    }
}
