//! The cluster's API, its tools, and the agent that runs in it.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{Cgroup, MI, freeze, http, until, wait_for};

pub const API: &str = "127.0.0.1:8001";
pub const POLICIES: &str = "/apis/cgwarden.io/v1alpha1/cgrouppolicies";
pub const HELM_INSTALL: &str =
    "helm upgrade --install cgwarden /payload/cgwarden-*.tgz --namespace kube-system";

/// Runs a script and returns what it printed. If it fails, the error also has its standard error.
pub fn try_sh(script: &str) -> Result<String, String> {
    let mut bash = Command::new("bash");
    // helm and kubectl are short-lived, so they need not spend emulated time on collecting garbage.
    bash.args(["-ec", script]).env("GOGC", "800").stdin(Stdio::null());
    let output = bash.output().unwrap();
    let [printed, errors] = [output.stdout, output.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
    if output.status.success() { Ok(printed) } else { Err(printed + &errors) }
}

#[track_caller]
pub fn sh(script: &str) -> String {
    match try_sh(script) {
        Ok(printed) => printed,
        Err(errors) => panic!("{script}: {errors}"),
    }
}

/// Reads an object from the API server. Returns null while the server is unreachable.
pub fn get(path: &str) -> Value {
    let response = http(API, &format!("GET {path}"), "application/json", "");
    response.and_then(|(_, body)| serde_json::from_str(&body).ok()).unwrap_or_default()
}

/// Sends a request, given as `METHOD PATH`. A patch is a merge patch, or a strategic one for a resize.
pub fn try_send(request: &str, body: &Value) -> Result<(), String> {
    let kind = match request.split(' ').next() {
        Some("PATCH") if request.ends_with("/resize") => "strategic-merge-patch+",
        Some("PATCH") => "merge-patch+",
        _ => "",
    };
    let (status, text) = http(API, request, &format!("application/{kind}json"), &body.to_string())
        .ok_or("no answer")?;
    if status < 300 { Ok(()) } else { Err(text) }
}

#[track_caller]
pub fn send(request: &str, body: &Value) {
    if let Err(refusal) = try_send(request, body) {
        panic!("{request}: {refusal}");
    }
}

/// Defines another project's resource with no schema, and waits until it is served.
pub fn define(api_version: &str, kind: &str, plural: &str, scope: &str) {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    let is_served = || get(&format!("/apis/{api_version}/{plural}"))["items"].is_array();
    if !is_served() {
        send("POST /apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
        until("the definition", is_served);
    }
}

/// Makes a namespace, unless an earlier scenario has: no controller here would finish deleting one.
pub fn ensure_namespace(name: &str) {
    if get(&format!("/api/v1/namespaces/{name}"))["kind"] != "Namespace" {
        send("POST /api/v1/namespaces", &json!({"metadata": {"name": name}}));
    }
}

pub fn policy(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "cgwarden.io/v1alpha1", "kind": "CgroupPolicy", "metadata": {"name": name}, "spec": spec})
}

/// Makes a policy for the pods whose label `app` is its name, and waits until the agent has it.
pub fn add_policy(name: &str, mut spec: Value) {
    spec["selector"]["matchLabels"]["app"] = json!(name);
    send(&format!("POST {POLICIES}"), &policy(name, &spec));
    until("the policy to be loaded", || {
        events("--type policy").iter().any(|event| event["policy"] == name)
    });
}

pub fn delete_policy(name: &str) {
    send(&format!("DELETE {POLICIES}/{name}"), &json!({}));
}

/// Installs or upgrades the release, and waits for its pod. Fails if two agents ever run at once.
pub fn install(values: &str) {
    let before = agent_pod()["metadata"]["uid"].clone();
    sh(&format!(
        "{HELM_INSTALL} --reset-values --set extraArgs='{{--hook-timeout=7s,--seccomp=kill}}' {values}"
    ));
    wait_for("the new agent", || {
        assert!(agent_pids().len() <= 1);
        let pod = agent_pod();
        let is_new = pod["metadata"]["uid"] != before;
        if is_new && pod["status"]["containerStatuses"][0]["ready"] == true {
            Ok(())
        } else {
            Err(pod["status"].to_string())
        }
    });
}

pub fn agent_pod() -> Value {
    let selector = "labelSelector=app.kubernetes.io/name=cgwarden&fieldSelector=spec.nodeName=node";
    get(&format!("/api/v1/namespaces/kube-system/pods?{selector}"))["items"][0].clone()
}

pub fn agent_address() -> String {
    let pod = agent_pod();
    let port = &pod["spec"]["containers"][0]["ports"][0]["containerPort"];
    format!("{}:{port}", pod["status"]["podIP"].as_str().unwrap())
}

/// Prints the agent's memory and CPU use. With `--release`, these are the basis of the chart's requests.
pub fn show_footprint() {
    let pid = agent_pids()[0];
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let cgroup = Cgroup(membership.trim().trim_start_matches("0::").into());
    let [now, peak] = ["memory.current", "memory.peak"]
        .map(|file| cgroup.read(file).parse::<i64>().unwrap() / MI);
    let resident = sh(&format!("grep VmRSS /proc/{pid}/status | tr -s ' \t' ' '"));
    let (cpu, started) = (
        cgroup.stat("cpu.stat", "usage_usec") / 1000,
        agent_pod()["status"]["containerStatuses"][0]["state"]["running"]["startedAt"].clone(),
    );
    let age =
        humantime::parse_rfc3339(started.as_str().unwrap()).unwrap().elapsed().unwrap().as_secs();
    println!(
        "The agent's cgroup: {now} MiB, {peak} MiB at its peak, {cpu} ms of CPU in {age} s. {resident}"
    );
}

pub fn agent_pids() -> Vec<u32> {
    pids_of("/usr/local/bin/cgwarden\0run")
}

/// Returns the processes whose command line starts like this.
pub fn pids_of(start: &str) -> Vec<u32> {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let is_it = |process: &std::fs::DirEntry| {
        std::fs::read(process.path().join("cmdline"))
            .is_ok_and(|line| line.starts_with(start.as_bytes()))
    };
    processes
        .filter(is_it)
        .filter_map(|process| process.file_name().to_str()?.parse().ok())
        .collect()
}

/// Kills the agent, runs a script before it can be back, and waits until it is ready again.
pub fn restart_agent(address: &str, meanwhile: &str) {
    let pid = agent_pids()[0];
    freeze(pid);
    sh(&format!("{meanwhile}\nkill -KILL {pid}"));
    until("a new agent", || agent_pids().iter().any(|new| *new != pid));
    expect_readiness(address, 200);
}

/// Does something while no pod can reach the API server. The server stays up, because it takes a
/// minute to start under emulation.
pub fn without_api(work: impl FnOnce()) {
    let rule = "from 10.244.0.0/24 to 10.96.0.1 ipproto tcp dport 443 prohibit";
    sh(&format!("ip rule add priority 5 {rule}"));
    work();
    sh("ip rule delete priority 5");
}

pub fn expect_readiness(address: &str, status: u16) {
    wait_for("the agent's readiness", || {
        let response = http(address, "GET /readyz", "text/plain", "");
        if response.as_ref().is_some_and(|(found, _)| *found == status) {
            Ok(())
        } else {
            Err(response)
        }
    });
}

/// Runs a `cgwarden` command on the node, and returns what it printed, whatever its exit code.
pub fn cgwarden(arguments: &str) -> String {
    let output = Command::new("/payload/cgwarden").args(arguments.split(' ')).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command of the plugin. If it fails, the error also has its standard error.
pub fn try_plugin(arguments: &str) -> Result<String, String> {
    try_sh(&format!("/payload/kubectl-cgwarden --request-timeout 5m {arguments}"))
}

#[track_caller]
pub fn plugin(arguments: &str) -> String {
    sh(&format!("/payload/kubectl-cgwarden --request-timeout 5m {arguments}"))
}

/// Waits until the condition Enforced has this reason for the policy's latest generation, and returns the status.
#[track_caller]
pub fn expect_enforced_reason(name: &str, reason: &str) -> Value {
    wait_for(&format!("{name} to be {reason}"), || {
        let mut policy = get(&format!("{POLICIES}/{name}"));
        let enforced = &policy["status"]["conditions"][2];
        let is_current = enforced["observedGeneration"] == policy["metadata"]["generation"];
        if is_current && enforced["reason"] == reason {
            Ok(policy["status"].take())
        } else {
            Err(policy["status"].to_string())
        }
    })
}

/// Waits for an Event with this reason and text in the namespace `default`.
#[track_caller]
pub fn expect_pod_event(reason: &str, text: &str) {
    wait_for(&format!("a {reason} Event with {text}"), || {
        let listed =
            get(&format!("/api/v1/namespaces/default/events?fieldSelector=reason={reason}"))
                .to_string();
        if listed.contains(text) { Ok(()) } else { Err(listed) }
    });
}

/// Removes what an uninstall leaves to the garbage collector. This cluster runs none, because that
/// would watch every kind of object.
pub fn remove_orphans() {
    send("DELETE /apis/apps/v1/namespaces/kube-system/replicasets", &json!({}));
    send("DELETE /api/v1/namespaces/kube-system/pods", &json!({}));
    until("the agent to go", || {
        agent_pids().is_empty() && get("/api/v1/namespaces/kube-system/pods")["items"] == json!([])
    });
}

/// Removes whatever an earlier scenario has left of a release, with its CRDs and its state.
pub fn remove_release() {
    if try_sh("helm uninstall cgwarden --namespace kube-system").is_ok() {
        remove_orphans();
    }
    sh(
        "rm -rf /var/lib/cgwarden; kubectl delete --ignore-not-found --filename /payload/deploy/chart/crds",
    );
}

pub fn events(filter: &str) -> Vec<Value> {
    wait_for("the history", || try_sh(&format!("/payload/cgwarden events -o json {filter}")))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Prints the services' last errors, and the end of the agent's log.
pub fn show_logs() {
    let script = "for unit in apiserver containerd kubelet; do
            journalctl --unit $unit --lines 200 --output cat | grep -E '^[EF]|level=error' | tail -3 | cut -c -400
        done
        for container in controller cgwarden; do cat /var/log/pods/kube-system_cgwarden*/$container/* | tail -15 | cut -c 41-500; done";
    println!("{}", try_sh(script).unwrap_or_else(|errors| errors));
}
