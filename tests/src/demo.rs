//! The agent's job, as a short story.

use std::fs;

use crate::harness::{Agent, Resources, usual};

const POLICY: &str = "\
apiVersion: cgwarden.io/v1alpha1
kind: CgroupPolicy
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  container:
    cpu: {burst: 50%}
    memory: {swap: 8Mi}
    unified: {pids.max: 512}
";

pub fn run() {
    let agent = Agent::prepare("");
    let show = |arguments: &str| {
        let output = agent.cli(arguments);
        assert!(output.status.success());
        println!("\n    $ cgwarden {arguments}");
        quote(&(String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr)));
    };
    fs::write(agent.policy_path("web"), POLICY).unwrap();
    agent.launch(None);

    println!("\n1. This node has one policy, for settings that a Pod spec cannot express.\n");
    quote(POLICY);

    println!(
        "\n2. A pod starts. Kubelet asks for 500m of CPU and 64Mi of memory; the policy adds the rest."
    );
    let pod = agent.pod("web");
    let mut app = pod.run("app", Resources { oom_score_adj: 992, ..usual() });
    show("explain shop/web/app");

    println!(
        "\n3. A tuning script lifts the container's memory limit. The agent puts it back, and names the writer."
    );
    app.overwrite("memory.max", "max");
    agent.expect_events("drift", 1);
    show("events --type drift");
    println!("\n    $ cat memory.max\n    {}", app.read("memory.max"));

    println!(
        "\n4. A child process takes 200Mi and is OOM-killed. The container lives on, so Kubernetes would say nothing."
    );
    app.order("hog 200").unwrap();
    agent.expect_events("oom", 1);
    show("events --type oom");
    println!("\n    $ curl -s localhost:9467/metrics | grep ^cgwarden_oom");
    let (_, metrics) = agent.http("/metrics").unwrap();
    metrics.lines().filter(|line| line.starts_with("cgwarden_oom")).for_each(quote);

    println!(
        "\n5. The container exits, and no hook says so. The agent sees its cgroup go, and forgets it."
    );
    app.exit();
    agent.expect_events("collected", 1);
    show("events --type collected");
    show("get");
}

fn quote(text: &str) {
    text.lines().for_each(|line| println!("    {line}"));
}
