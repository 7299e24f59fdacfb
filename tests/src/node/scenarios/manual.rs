//! The manual's commands, read from its pages and run as they stand.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{MI, Terminal, until, until_eq, wait_for},
    node::{
        cluster::{
            agent_pids, agent_pod, cgwarden, ensure_namespace, events, get, send, sh, try_send,
            try_sh,
        },
        pod::Pod,
    },
};

fn page(name: &str) -> String {
    fs::read_to_string(format!("/payload/{name}.md")).unwrap()
}

/// The first fenced block of a page that holds this text.
fn block(name: &str, text: &str) -> String {
    let page = page(name);
    let found = page.split("```").skip(1).step_by(2).find(|block| block.contains(text));
    found.unwrap_or_else(|| panic!("{name} has no {text}")).split_once('\n').unwrap().1.into()
}

/// The commands in a page's running text that start like this.
fn inline(name: &str, start: &str) -> Vec<String> {
    let page = page(name);
    let prose = page.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
    let found: Vec<_> = prose.filter(|code| code.starts_with(start)).map(String::from).collect();
    assert!(!found.is_empty(), "{name} has no {start}");
    found
}

/// As in a checkout after `cargo xtask dist`, with the manual's shell functions.
fn in_checkout(script: &str) -> String {
    let functions = block("docs/operations", "cgw()");
    format!("cd /payload; PATH=$PATH:/payload:/opt/current; {functions}\n{script}")
}

#[track_caller]
pub fn cgw(script: &str) -> String {
    sh(&in_checkout(script))
}

fn expect_agent(mode: &str) {
    until(&format!("an agent in {mode} mode"), || {
        let pod = agent_pod();
        pod["spec"].to_string().contains(mode)
            && pod["status"]["containerStatuses"][0]["ready"] == true
    });
}

/// This cluster runs no garbage collector, which would watch every kind of object.
pub fn remove_agent_pod() {
    send("DELETE /api/v1/namespaces/kube-system/pods", &json!({}));
    until("the agent to go", || agent_pids().is_empty() && agent_pod().is_null());
}

fn start_pod(name: &str) {
    ensure_namespace("shop");
    let manifest = Pod::manifest(name, name, "");
    wait_for("the pod to be admitted", || try_send("POST /api/v1/namespaces/shop/pods", &manifest));
    until("the pod to run", || {
        get(&format!("/api/v1/namespaces/shop/pods/{name}"))["status"]["phase"] == "Running"
    });
}

fn actual(file: &str) -> Value {
    let explained: Value =
        serde_json::from_str(&cgwarden("explain -o json shop/web/app")).unwrap_or_default();
    let mut settings = explained["settings"].as_array().into_iter().flatten();
    settings
        .find(|setting| setting["file"] == file)
        .map_or(Value::Null, |setting| setting["actual"].clone())
}

pub fn install_operate_and_uninstall_as_written() {
    // Whatever an earlier scenario has left.
    if try_sh("helm uninstall cgwarden --namespace kube-system").is_ok() {
        remove_agent_pod();
    }
    sh("rm -r /var/lib/cgwarden; mkdir /payload/target; ln -s /payload /payload/target/dist");
    fs::write("/payload/web.yaml", block("README", "kind: CgroupPolicy")).unwrap();
    start_pod("web");

    cgw(&block("docs/install", "images import"));
    let install = block("docs/install", "helm install");
    assert!(install.starts_with(&block("README", "helm install")));
    assert!(cgw(&install).contains("throttle-before-oom"));
    cgw(&block("docs/install", "mode=enforce"));
    cgw(&block("docs/upgrade", "helm upgrade"));
    expect_agent("enforce");
    operate();
    follow_how_tos();

    cgw(&block("docs/operations", "mode=pause"));
    expect_agent("pause");
    cgw(&block("docs/operations", "helm uninstall"));
    remove_agent_pod();

    cgw(&block("docs/install", "deploy/cgwarden.yaml"));
    expect_agent("audit");
    cgw("kubectl delete --filename deploy/cgwarden.yaml");
    remove_agent_pod();

    cgw(&block("docs/install", "systemctl"));
    until("the service to find the pod", || actual("memory.max") == "67108864");
    sh("systemctl stop cgwarden");
}

fn follow_how_tos() {
    start_pod("batch");
    for policy in ["cpu-burst", "keep-cache", "idle-batch", "throttle-before-oom", "startup-boost"]
    {
        cgw(&block("docs/how-tos", &format!("policies/{policy}.yaml")));
    }
    for (file, value) in [("cpu.max.burst", 50_000), ("memory.low", 64 * MI)] {
        until_eq(file, &json!(value.to_string()), || actual(file));
    }
    until("every setting to have its effect", || {
        let listed = cgwarden("get");
        listed.lines().filter(|line| line.starts_with("shop")).all(|line| line.contains("enforced"))
    });
    for command in inline("docs/how-tos", "cgw ") {
        cgw(&command);
    }
    send("DELETE /api/v1/namespaces/shop/pods/batch", &json!({}));
}

fn operate() {
    until("the agent to know the pod", || !actual("memory.max").is_null());
    let scope = Pod::scope_of(&get("/api/v1/namespaces/shop/pods/web"));
    scope.write("memory.max", "max");
    let writer = format!("node (pid {})", std::process::id());
    until("the history to name the writer", || cgwarden("events shop/web").contains(&writer));
    for command in inline("docs/operations", "cgw ") {
        // `diff` has a finding.
        let result = try_sh(&in_checkout(&command));
        match result {
            Err(printed) => assert!(
                command.contains("diff") && printed.contains("memory.high"),
                "{command}: {printed}"
            ),
            Ok(printed) => assert!(!printed.is_empty() && !command.contains("diff"), "{command}"),
        }
    }
    assert_eq!(actual("memory.max"), (2048 * MI).to_string());
    assert!(events("--type operator").iter().any(|event| event["reason"] == "INC-7"));
    let mut shell = std::process::Command::new("setsid");
    shell.args(["bash", "-c", &in_checkout("cgw shop/web top")]);
    let mut top = Terminal::run(shell, 80, 24);
    top.expect("the pod", |lines| lines.iter().any(|line| line.starts_with("shop/web/app")));
    top.press("q");
    assert!(top.process.wait().unwrap().success());

    let console = block("README", "$ cgwarden events");
    let typed = console.lines().filter_map(|line| line.strip_prefix("$ ")).map(String::from);
    let others = [
        ("docs/runbook", "cgwarden "),
        ("docs/runbook", "kubectl "),
        ("docs/policies", "kubectl "),
        ("docs/policies", "cgwarden explain "),
        ("docs/commands", "source "),
        ("docs/commands", "cgwarden "),
    ];
    for command in typed.chain(others.iter().flat_map(|(name, start)| inline(name, start))) {
        let command = command.replace("TARGET", "shop/web/app");
        // The agent's own pod has the cluster's credentials.
        cgw(&command.replace("cgwarden doctor", "cgw node doctor"));
    }
    cgw(
        "cgwarden check web.yaml; cgwarden unset shop/web/app memory.max --manager operator --reason over",
    );
    assert_eq!(actual("memory.max"), (64 * MI).to_string());
}
