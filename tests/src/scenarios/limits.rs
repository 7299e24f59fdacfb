//! At each stated limit of input the agent stays within the chart's memory limit, and just past it
//! the input is refused with its cause.

use std::{fmt::Write, fs};

use crate::harness::{Agent, Cgroup, Driver, Hook, MI, Pod, Runtime, files, is_v2, usual};

super::scenarios! {
    aliases_count_at_their_expanded_size,
    the_largest_documents_fit needs TimeAndSolitude,
    the_largest_requests_fit,
    ten_thousand_containers_fit needs TimeAndSolitude,
}

/// Starts an agent in a cgroup with the chart's memory limit.
fn capped_agent() -> (Agent, Cgroup) {
    let agent = Agent::start("");
    let cap = Cgroup::make(&format!("/chart{}", agent.number));
    cap.write(files().memory, 256 * MI);
    cap.write(files().swap, if is_v2() { 0 } else { 256 * MI });
    cap.add_process(agent.pid());
    (agent, cap)
}

fn show_peak(agent: &Agent, what: &str) {
    let peak = crate::harness::counter(agent.pid(), "status", "VmHWM:") >> 10;
    println!("With {what}, the agent's peak resident memory was {peak} MiB.");
    assert!(peak < 256);
}

/// Returns a policy whose annotations hold one text, and this many aliases of it.
fn with_aliases(name: &str, text_bytes: usize, aliases: usize) -> String {
    let mut annotations = format!("a: &text {}", "x".repeat(text_bytes));
    for number in 0..aliases {
        write!(annotations, ", a{number}: *text").unwrap();
    }
    Agent::policy_text(&format!("{name}, annotations: {{{annotations}}}"), "")
}

fn aliases_count_at_their_expanded_size() {
    let (agent, _cap) = capped_agent();
    fs::write(agent.policy_path("bomb"), with_aliases("bomb", 1_000_000, 60)).unwrap();
    agent.expect_event("warning", "aliases");
    fs::write(agent.policy_path("usual"), with_aliases("usual", 20, 100)).unwrap();
    agent.expect_metric("policies", 1);
    show_peak(&agent, "a file of 60 large aliases");
}

fn the_largest_documents_fit() {
    let (agent, _cap) = capped_agent();
    let app = agent.pod("web").run("app", usual());
    let write = |name: &str, text: String| {
        let unfinished = agent.folder.join("unfinished");
        fs::write(&unfinished, text).unwrap();
        fs::rename(unfinished, agent.policy_path(name)).unwrap();
    };
    // Each of these has 72 values, so 2,000 of them are close to the limit of all documents.
    let policy = |number: usize| {
        let env: Vec<_> = (0..62).map(|index| format!("V{index}: {number}")).collect();
        let spec = format!(
            "selector: {{namespaces: [n{number}]}}, inject: {{env: {{{}}}}}",
            env.join(", ")
        );
        Agent::policy_text(&format!("p{number}"), &spec)
    };
    for file in 0..4 {
        write(
            &format!("many-{file}"),
            (0..500).map(|index| policy(500 * file + index)).collect::<Vec<_>>().join("---\n"),
        );
    }
    agent.expect_metric("policies", 2000);
    write("one-more", Agent::policy_text("one-more", ""));
    agent.expect_event("warning", "at most 2000 documents");
    write("values", format!("[{}]", "1,".repeat(50_001)));
    agent.expect_event("warning", "values.yaml");
    for name in ["many-0", "many-1", "many-2", "many-3", "one-more", "values"] {
        fs::remove_file(agent.policy_path(name)).unwrap();
    }
    agent.expect_metric("policies", 0);

    for name in ["large-0", "large-1"] {
        write(name, with_aliases(name, 1_040_000, 1));
    }
    agent.expect_metric("policies", 2);
    write("large-2", with_aliases("large-2", 100_000, 1));
    agent.expect_event("warning", "all documents together");
    app.assert_drift_count(0);
    show_peak(&agent, "the largest documents");
}

fn the_largest_requests_fit() {
    let (agent, _cap) = capped_agent();
    let mut pod = agent.unannounced_pod("web", Driver::Systemd);
    pod.request.labels.insert("a".into(), "x".repeat(63 << 10));
    let annotation =
        |number| (format!("set.cgwarden.io/pids.max.c{number}"), format!("{:>16000}", 64));
    pod.request.annotations.extend((0..128).map(annotation));
    let mut resources = usual();
    resources.unified.extend((1..256).map(|number| (format!("k{number}"), "1".into())));
    let mut app = pod.container("app", resources, Runtime::default());
    app.request.container_envs.insert("A".into(), "x".repeat(1900 << 10));
    for hook in [Hook::PreCreate, Hook::PreStart] {
        app.hook(hook);
    }
    assert_eq!(agent.metric("containers"), 1);
    agent.assert_no_series("hook_requests_total result=\"invalid\"");
    show_peak(&agent, "the largest request");
}

fn ten_thousand_containers_fit() {
    let (agent, _cap) = capped_agent();
    agent.set_policy("p", Some("container: {cpu: {limit: 50%}, unified: {pids.max: 64}}"));
    let pods: Vec<_> = (0..1000).map(|number| agent.pod(&format!("web-{number}"))).collect();
    // The guest has too little memory for so many cgroups with the controllers that no setting uses.
    for pod in pods.iter().filter(|_| is_v2()) {
        pod.cgroup.write("cgroup.subtree_control", "+cpu +memory +pids");
    }
    let start = |(number, pod): (usize, &Pod<'_>)| {
        let mut app = pod.container(&format!("app-{number}"), usual(), Runtime::default());
        app.make();
        app.hook(Hook::PostStart);
        app.cgroup
    };
    let cgroups: Vec<_> = pods.iter().cycle().take(10_001).enumerate().map(start).collect();
    for cgroup in &cgroups[..10_000] {
        cgroup.expect("pids.max", 64);
    }
    assert_eq!(agent.metric("bound_reached_total bound=\"containers\""), 1);
    agent.expect_event("warning", "10000 containers are tracked already");
    assert_eq!(agent.containers().len(), 10_000);
    show_peak(&agent, "10,000 containers");
    agent.kill();
    cgroups.iter().chain(pods.iter().map(|pod| &pod.cgroup)).for_each(Cgroup::remove);
}
