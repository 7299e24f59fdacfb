//! The manual's commands, read from its pages and run as they stand.

use std::fs;

use serde_json::json;

use crate::{
    harness::{Cgroup, MI, until, until_eq, wait_for},
    node::{
        cluster::{
            agent_pod, cgwarden, ensure_namespace, events, expect_enforced_reason, get,
            remove_orphans, remove_release, send, sh, try_send, try_sh,
        },
        pod::Pod,
    },
};

/// The files of a container and of its parents that the manual's policies and commands change.
const FILES: [&str; 7] = [
    "cpu.max",
    "cpu.max.burst",
    "cpu.idle",
    "memory.min",
    "memory.low",
    "memory.high",
    "memory.max",
];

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

/// Runs a script as in a checkout after `cargo xtask dist`.
fn try_run(script: &str) -> Result<String, String> {
    try_sh(&format!("cd /payload; PATH=$PATH:/payload:/opt/current\n{script}"))
}

#[track_caller]
fn run(script: &str) -> String {
    try_run(script).unwrap_or_else(|errors| panic!("{script}: {errors}"))
}

/// Runs the block of a page in `docs` that holds `text`, and checks that it prints `expected`.
#[track_caller]
fn follow(name: &str, text: &str, expected: &str) {
    let printed = run(&block(&format!("docs/{name}"), text));
    assert!(printed.contains(expected), "{name}, {text}: {printed}");
}

fn expect_agent(mode: &str) {
    until(&format!("an agent in {mode} mode"), || {
        let pod = agent_pod();
        pod["spec"].to_string().contains(mode)
            && pod["status"]["containerStatuses"][0]["ready"] == true
    });
}

/// Returns the cgroup of the pod's container.
fn start_pod(name: &str) -> Cgroup {
    ensure_namespace("shop");
    let (manifest, path) =
        (Pod::manifest(name, name, ""), format!("/api/v1/namespaces/shop/pods/{name}"));
    wait_for("the pod to be admitted", || try_send("POST /api/v1/namespaces/shop/pods", &manifest));
    until("the pod to run", || get(&path)["status"]["phase"] == "Running");
    Pod::scope_of(&get(&path))
}

pub fn install_operate_and_uninstall_as_written() {
    remove_release();
    sh("mkdir /payload/target; ln -s /payload /payload/target/dist");
    fs::write("/payload/web.yaml", block("README", "kind: CgroupPolicy")).unwrap();
    let web = start_pod("web");
    let values = || -> Vec<_> {
        let container = Pod::scope_of(&get("/api/v1/namespaces/shop/pods/web"));
        let levels = std::iter::successors(Some(container), |one| Some(one.parent())).take(4);
        levels.map(|level| FILES.map(|file| level.read(file))).collect()
    };
    let before = values();

    get_started(&web);
    follow("upgrade", "helm upgrade", "deployed");
    expect_agent("enforce");
    operate(&web);
    follow_how_tos();
    run_inline_commands();

    follow("operations", "mode=pause", "is paused on every node");
    expect_agent("pause");
    let pins = std::path::Path::new("/sys/fs/bpf/cgwarden");
    assert!(pins.exists());
    follow("operations", "helm uninstall", "uninstalled");
    remove_orphans();
    assert!(!pins.exists());
    assert_eq!(values(), before);
    let kinds = "crd,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings,roles,rolebindings,serviceaccounts,leases,jobs,deployments,daemonsets";
    let left = sh(&format!("kubectl get {kinds} --all-namespaces --output name"));
    assert!(!left.contains("cgwarden"), "{left}");

    follow("install", "deploy/cgwarden.yaml", "created");
    expect_agent("audit");
    run("kubectl delete --filename deploy/cgwarden.yaml");
    remove_orphans();

    follow("install", "systemctl", "");
    until("the service to find the pod", || cgwarden("get").contains("shop"));
    sh("systemctl stop cgwarden");
}

fn get_started(web: &Cgroup) {
    const PAGE: &str = "getting-started";
    follow(PAGE, "images import", "");
    follow(PAGE, "/usr/local/bin", "");
    assert!(
        block("docs/getting-started", "helm install").starts_with(&block("README", "helm install"))
    );
    follow(PAGE, "helm install", "in audit mode");
    follow(PAGE, "cgwarden check", "shop/web");
    expect_enforced_reason("throttle-before-oom", "Audited");
    follow(PAGE, "--type audit", "memory.high is max, and policy/throttle-before-oom wants");
    assert_eq!(web.read("memory.high"), "max");
    follow(PAGE, "mode=enforce", "condition met");
    assert_eq!(web.read("memory.high"), "60395520");
}

fn operate(web: &Cgroup) {
    const PAGE: &str = "operations";
    run("kubectl apply --filename deploy/policies/swap.yaml");
    expect_enforced_reason("swap", "NoPods");
    follow(PAGE, "cgwarden status", "swap: the selector matches no running pod");
    follow(PAGE, "cgwarden check", "web would select 1 pod");
    let changes = try_run(&block("docs/operations", "cgwarden diff")).unwrap_err();
    assert!(changes.contains("cpu.max.burst"), "{changes}");
    follow("gitops", "--offline", "is valid");

    web.write("memory.max", "max");
    let writer = format!("node (pid {})", std::process::id());
    until("the history to name the writer", || cgwarden("events shop/web").contains(&writer));
    follow(PAGE, "cgwarden explain", &writer);

    try_sh("kubectl exec --namespace shop web -- dd if=/dev/zero of=/dev/null bs=200M count=1")
        .unwrap_err();
    let object = || get("/api/v1/namespaces/shop/pods/web");
    until("a restart", || {
        let status = &object()["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    follow(PAGE, "--type oom", "oom-killed");
    let web = Pod::scope_of(&object());

    follow(PAGE, "allowOverrides", "created");
    expect_enforced_reason("shop-overrides", "Enforced");
    let raise = block("docs/operations", "cgwarden override")
        .replace("kubectl cgwarden", "kubectl cgwarden --context developer");
    assert!(run(&raise.replace("--ttl 1h", "--ttl 30s")).contains("is Active until"));
    assert_eq!(web.read("memory.max"), (128 * MI).to_string());
    web.expect("memory.max", 64 * MI);
    until("the override's end to show", || {
        let shown = run(&block("docs/operations", "get cgroupoverrides"));
        shown.contains("Expired") && shown.contains("OverrideEnded")
    });

    follow(PAGE, "cgwarden set", "2Gi");
    assert!(events("--type operator").iter().any(|event| event["reason"] == "INC-7"));
    web.expect("memory.max", 64 * MI);
    follow(PAGE, "cgwarden pause", "is enforced again");
}

fn follow_how_tos() {
    start_pod("batch");
    for policy in ["cpu-burst", "keep-cache", "idle-batch", "throttle-before-oom", "startup-boost"]
    {
        follow("how-tos", &format!("policies/{policy}.yaml"), "");
        expect_enforced_reason(policy, "Enforced");
    }
    let web = Pod::scope_of(&get("/api/v1/namespaces/shop/pods/web"));
    until_eq("the files", &["50000".to_owned(), (64 * MI).to_string()], || {
        ["cpu.max.burst", "memory.low"].map(|file| web.read(file))
    });
    until("every setting to have its effect", || {
        cgwarden("get")
            .lines()
            .filter(|line| line.starts_with("shop"))
            .all(|line| line.contains("enforced"))
    });
    send("DELETE /api/v1/namespaces/shop/pods/batch", &json!({}));
}

fn run_inline_commands() {
    let console = block("README", "$ kubectl cgwarden events");
    let typed = console.lines().filter_map(|line| line.strip_prefix("$ ")).map(String::from);
    let others = [
        ("docs/how-tos", "kubectl "),
        ("docs/runbook", "kubectl "),
        ("docs/policies", "kubectl "),
        ("docs/cluster", "kubectl "),
        ("docs/plugin", "source "),
        ("docs/commands", "source "),
        ("docs/commands", "cgwarden "),
    ];
    let mut commands: Vec<_> =
        typed.chain(others.iter().flat_map(|(name, start)| inline(name, start))).collect();
    commands.sort();
    commands.dedup();
    for command in commands {
        run(&command
            .replace("POD", "web")
            .replace("NAMESPACE", "shop")
            .replace("NODE", "node")
            .replace("POLICY", "cpu-burst"));
    }
}
