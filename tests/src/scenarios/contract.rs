//! The names that programs rely on: flags, RPCs, JSON fields and metrics. They are only ever added to.

use std::collections::BTreeSet;

use cgwarden_proto::{admin, hooks};
use prost_reflect::{DescriptorPool, FieldDescriptor};
use serde_json::{Value, json};

use crate::harness::{Agent, Container, Hook, NriSocket, Runtime, is_linux_5_10, until, usual};

super::scenarios! {
    flags_fields_and_metrics_match_their_snapshot needs V2,
}

const SNAPSHOT: &str = include_str!("../../fixtures/contract.txt");
/// Linux 5.10 lacks the counters behind these.
const METRICS_OF_NEWER_KERNELS: [&str; 2] =
    ["cgwarden_cpu_bursts_total", "cgwarden_memory_peak_bytes"];
/// The names in these are data.
const MAPS: [&str; 8] = [
    "limits",
    "pod_limits",
    "fieldsV1",
    "sandbox_resources",
    "sandbox_overhead",
    "items",
    "policy",
    "pod_patch",
];

fn fields(prefix: &str, value: &Value, names: &mut BTreeSet<(String, String)>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| fields(prefix, item, names)),
        Value::Object(object) => {
            for (name, value) in object {
                names.insert((prefix.into(), name.clone()));
                if !MAPS.contains(&name.as_str()) {
                    fields(&format!("{prefix}.{name}"), value, names);
                }
            }
        }
        _ => {}
    }
}

fn add_flags(agent: &Agent, names: &mut BTreeSet<(String, String)>) {
    let help = agent.done("--help");
    let listed = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .split("\n\n")
        .next()
        .unwrap()
        .lines()
        .filter(|line| !line.starts_with("   "));
    for command in listed
        .map(|line| line.split_whitespace().next().unwrap())
        .filter(|command| *command != "help")
    {
        let command = command.replace("rollout", "rollout status");
        let help = agent.done(&format!("{command} -h"));
        let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
        let flags = options.flat_map(|line| {
            line.split([' ', ','])
                .filter(|word| !word.is_empty())
                .take_while(|word| word.starts_with('-'))
        });
        names.extend(flags.map(|flag| (format!("flags {command}"), flag.into())));
    }
}

fn add_rpcs(names: &mut BTreeSet<(String, String)>) {
    for encoded in [hooks::DESCRIPTORS, admin::DESCRIPTORS] {
        let pool = DescriptorPool::decode(encoded).unwrap();
        for service in pool.services() {
            let group = format!("rpc {}", service.full_name());
            names.extend(service.methods().map(|method| (group.clone(), method.name().into())));
        }
        for message in pool.all_messages().filter(|message| !message.is_map_entry()) {
            let group = format!("message {}", message.full_name());
            let field = |field: FieldDescriptor| {
                (group.clone(), format!("{}={}", field.name(), field.number()))
            };
            names.extend(message.fields().map(field));
        }
    }
}

/// Causes one event of each type.
fn act(agent: &Agent) -> [Container<'_>; 2] {
    let pod = agent.pod("web");
    agent.set_policy(
        "s",
        Some("selector: {containers: [leak]}, container: {memory: {high: 32Mi, low: 1Mi}}"),
    );
    let mut leak = pod.run("leak", usual());
    leak.order("hog 56").unwrap();
    agent.set_policy("p", Some("container: {memory: {max: 32Mi}, cpuset: {cpus: 63}}"));
    agent.set_policy("q", Some("mode: Audit, container: {unified: {pids.max: 9}}"));
    let (mut app, mut left) =
        (pod.run("app", usual()), pod.container("left", usual(), Runtime::default()).started());
    // The kernel does not log the usage at every kill while other scenarios cause many.
    let mut kills = 0;
    until("a kill with its usage", || {
        app.order("hog 64").unwrap();
        kills += 1;
        agent.expect_events("oom", kills)[kills - 1]["usage"].is_object()
    });
    until("a fight", || {
        app.write("cpu.weight", 7);
        !agent.events("contested").is_empty()
    });
    agent.set_policy("p", Some("container: {cpuset: {cpus: 0}}"));
    agent.write_object(
        "apps.kusionstack.io/v1alpha1/PodTransitionRule",
        &json!({"name": "odd"}),
        &json!({"selector": {}, "rules": [{"name": "a"}]}),
    );
    agent.set_policy("r", Some("transitionRules: [absent], container: {memory: {high: 60Mi}}"));
    left.workload = None;
    left.hook(Hook::PostStop);
    for kind in ["oom", "enforced", "leftover", "rollout", "warning"] {
        agent.expect_event(kind, "");
    }
    [app, leak]
}

fn flags_fields_and_metrics_match_their_snapshot() {
    let agent = Agent::prepare("--gc-grace 0s");
    let socket = NriSocket::open(&agent);
    agent.launch(None);
    drop(socket.configure(""));
    drop(socket);
    let mut names = BTreeSet::new();
    add_flags(&agent, &mut names);
    add_rpcs(&mut names);
    let _running = act(&agent);
    let (good, bad) = (agent.folder.join("good.yaml"), agent.folder.join("bad.yaml"));
    std::fs::write(&good, Agent::policy_text("d", "container: {memory: {low: 1Mi}}")).unwrap();
    std::fs::write(&bad, "kind: Other").unwrap();
    let (diff, check) = (
        format!("diff {}", good.display()),
        format!("check {} {}", agent.folder.join("policies").display(), bad.display()),
    );
    for command in [
        "get",
        "top",
        "rollout status",
        "set shop/web/app pids.max=50",
        "explain shop/web",
        "explain shop/web/leak",
        "advise",
        &diff,
        &check,
        "doctor",
        "pause",
        "resume",
        "restore",
    ] {
        let printed = agent.cli(&format!("{command} -o json")).stdout;
        fields(
            &format!("json {}", command.split(' ').next().unwrap()),
            &serde_json::from_slice(&printed).unwrap(),
            &mut names,
        );
    }
    for line in agent.done("events -o json").lines() {
        let mut event: Value = serde_json::from_str(line).unwrap();
        // These have a writer only if a write happened to cause them. `contested` pins the field.
        if matches!(event["type"].as_str(), Some("audit" | "enforced" | "unenforced")) {
            event.as_object_mut().unwrap().remove("writer");
        }

        fields(&format!("event {}", event["type"].as_str().unwrap()), &event, &mut names);
    }
    for line in agent
        .http("/metrics")
        .unwrap()
        .1
        .lines()
        .filter(|line| line.starts_with("cgwarden_") && !line.contains("level_wait_"))
    {
        let mut parts = line.rsplit_once(' ').unwrap().0.split(['{', ',']);
        let name = format!("metric {}", parts.next().unwrap());
        names.extend(
            parts
                .filter_map(|label| label.split_once('='))
                .map(|(label, _)| label)
                .chain([""])
                .map(|label| (name.clone(), label.into())),
        );
    }

    let mut lines: Vec<String> = Vec::new();
    for (group, name) in names {
        match lines.last_mut().filter(|line| line.split(':').next() == Some(&group)) {
            Some(line) => *line = format!("{line} {name}"),
            None => lines.push(format!("{group}: {name}").trim_end().into()),
        }
    }
    let is_expected = |line: &&str| {
        !is_linux_5_10() || !METRICS_OF_NEWER_KERNELS.iter().any(|name| line.contains(name))
    };
    assert!(
        lines.iter().eq(SNAPSHOT.lines().filter(is_expected)),
        "if nothing is missing, make this tests/fixtures/contract.txt:\n{}\n",
        lines.join("\n")
    );
}
