//! Transition rules on one node, with no API server.

use serde_json::{Value, json};

use crate::harness::{
    Agent, Container, MI, Webhook, files, is_v2, until, until_eq, usual, wait_for,
};

super::scenarios! {
    a_change_goes_one_pod_at_a_time_across_a_crash,
    an_oom_kill_keeps_the_slot_until_the_policy_is_reverted,
    a_webhook_is_asked_in_batches_and_its_failure_policy_counts,
}

const PODS: [&str; 3] = ["a", "b", "c"];

fn write_rules(agent: &Agent, rules: &Value) {
    let spec = json!({"selector": {}, "rules": rules});
    agent.write_object(
        "apps.kusionstack.io/v1alpha1/PodTransitionRule",
        &json!({"name": "careful"}),
        &spec,
    );
}

fn one_at_a_time() -> Value {
    json!({"name": "budget", "availablePolicy": {"maxUnavailableValue": "50%"}})
}

fn limit_pids(agent: &Agent, count: u32) {
    agent.set_policy(
        "p",
        Some(&format!("transitionRules: [careful], container: {{unified: {{pids.max: {count}}}}}")),
    );
}

fn changed(apps: &[Container<'_>], value: &str) -> Vec<&'static str> {
    PODS.into_iter()
        .zip(apps)
        .filter(|(_, app)| app.read("pids.max") == value)
        .map(|(name, _)| name)
        .collect()
}

fn a_change_goes_one_pod_at_a_time_across_a_crash() {
    let (agent, webhook) = (Agent::start("--rollout-settle 0s"), Webhook::start());
    agent.set_policy("p", Some("container: {unified: {pids.max: 100}}"));
    let apps = PODS.map(|name| agent.pod(name).run("app", usual()));
    limit_pids(&agent, 200);
    agent.expect_rollout("a", "precheck", "no such PodTransitionRule");
    let setting = agent.expect_state(&apps[0].id, "pids.max", "gated");
    assert!(
        setting.wanted() == "200" && setting.reason().contains("waits on careful: no such"),
        "{setting:?}"
    );
    agent.expect_metric("settings_unenforced reason=\"gated\"", 3);

    // Neither a repair nor a creation waits.
    apps[0].overwrite("pids.max", 7);
    apps[0].expect("pids.max", 100);
    let new = agent.pod("new");
    let mut fresh = new.run("app", usual());
    assert_eq!(fresh.read("pids.max"), "200");
    fresh.exit();
    new.delete();

    write_rules(
        &agent,
        &json!([one_at_a_time(), {"name": "after", "stage": "PostCheck", "webhook": webhook.config()}]),
    );
    let mut done = Vec::new();
    for turn in 0..3 {
        let pod = webhook.next_pod();
        if turn == 1 {
            agent.kill();
            agent.launch(None);
        }
        agent.expect_rollout(&pod, "postcheck", "not yet");
        done.push(pod.clone());
        done.sort();
        for other in PODS.into_iter().filter(|name| done.iter().all(|done| done != name)) {
            agent.expect_rollout(
                other,
                "precheck",
                &format!("; {pod} is changing (only this node's"),
            );
        }
        assert_eq!(changed(&apps, "200"), done);
        let status = agent.cli("rollout status p");
        let printed = String::from_utf8(status.stdout).unwrap();
        assert!(
            status.status.code() == Some(1)
                && printed.contains("postcheck  careful/after")
                && printed.contains("this node alone"),
            "{printed}"
        );
        webhook.approve(&pod);
    }
    until("the end of the rollout", || agent.rollouts().is_empty());
    assert!(agent.done("rollout status").starts_with("No gated change"));
    assert!(
        agent.done("events --type rollout").contains("shop/a: the change of policy/p is completed")
    );
    apps[0].assert_drift_count(1);
}

fn an_oom_kill_keeps_the_slot_until_the_policy_is_reverted() {
    let agent = Agent::prepare("--rollout-settle 1h");
    write_rules(&agent, &json!([one_at_a_time()]));
    agent.launch(None);
    let mut apps = PODS.map(|name| agent.pod(name).run("app", usual()));
    agent.set_policy("p", Some("transitionRules: [careful], container: {memory: {max: 24Mi}}"));
    let limits = |apps: &[Container<'_>]| {
        apps.iter()
            .map(|app| app.read(files().memory).parse::<i64>().unwrap() / MI)
            .collect::<Vec<_>>()
    };
    let first = wait_for("the first change", || {
        limits(&apps).iter().position(|limit| *limit == 24).ok_or(())
    });
    agent.expect_rollout(PODS[first], "settle", "watched until");

    apps[first].order("hog 40").unwrap();
    agent.expect_event("rollout", "failed");
    agent.kill();
    agent.launch(None);
    agent.expect_rollout(PODS[first], "failed", "OOM-killed");
    agent.expect_rollout(
        PODS[(first + 1) % 3],
        "precheck",
        &format!("{} is changing", PODS[first]),
    );
    assert!(agent.explain(&apps[first].id).warnings.concat().contains("policy/p is at failed"));
    assert_eq!(limits(&apps).iter().sum::<i64>(), 24 + 64 + 64);

    agent.set_policy("p", None);
    until_eq("the limits", &[64; 3], || limits(&apps));
    agent.expect_event("rollout", "reverted");
    assert_eq!(agent.rollouts(), []);
    assert_eq!(
        apps[first].read(files().swap),
        if is_v2() { "0".into() } else { (64 * MI).to_string() }
    );
}

fn a_webhook_is_asked_in_batches_and_its_failure_policy_counts() {
    let (agent, webhook) = (Agent::start("--rollout-settle 0s"), Webhook::start());
    let apps = PODS.map(|name| agent.pod(name).run("app", usual()));
    let mut config = webhook.config();
    config["parameters"] =
        json!([{"key": "app", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['app']"}}}]);
    write_rules(&agent, &json!([{"name": "ask", "webhook": config}]));
    webhook.approve("b");
    limit_pids(&agent, 200);
    apps[1].expect("pids.max", 200);
    until("a second question", || webhook.requests().len() > 1);
    let asked = |request: &Value| {
        let mut pods: Vec<_> = request["resources"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pod| pod["parameters"]["app"].as_str().unwrap().to_owned())
            .collect();
        pods.sort();
        pods.concat()
    };
    assert_eq!(webhook.requests()[..2].iter().map(asked).collect::<Vec<_>>(), ["abc", "ac"]);
    assert_eq!(changed(&apps, "200"), ["b"]);

    let mut closed = json!({"clientConfig": {"url": "http://127.0.0.1:1/check"}});
    write_rules(&agent, &json!([{"name": "ask", "webhook": closed}]));
    agent.expect_rollout("a", "precheck", "the webhook failed: Connection refused");
    assert_eq!(changed(&apps, "200"), ["b"]);

    closed["failurePolicy"] = json!("Ignore");
    write_rules(&agent, &json!([{"name": "ask", "webhook": closed}]));
    until_eq("the changed pods", &PODS, || changed(&apps, "200"));
    agent.expect_event("warning", "careful/ask is passed over");
}
