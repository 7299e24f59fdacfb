//! What lets users see a problem and the gain: `top`, the metrics, OOM events and `advise`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Agent, MI, Resources, files, is_v2, until, usual, wait_for, with_memory};

super::scenarios! {
    top_and_the_metrics_show_a_pod_that_throttles_its_container,
    a_throttled_container_is_advised_burst_that_can_be_applied needs Linux5_15,
    a_slow_start_is_advised_a_boost_and_a_calm_container_nothing,
    a_cache_that_a_neighbour_evicts_is_advised_protection needs V2,
    a_stall_is_advised_a_higher_value needs V2,
    an_oom_kill_has_its_usage_and_is_advised_a_higher_limit needs Solitude,
}

fn advice(agent: &Agent, target: &str) -> Value {
    serde_json::from_str(&agent.done(format!("advise -o json {target}").trim_end())).unwrap()
}

fn kinds(advice: &Value) -> Vec<&str> {
    advice["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

/// Saves the YAML output as a policy file, as it is.
fn apply(agent: &Agent, target: &str) {
    let path = agent.folder.join("advice.yaml");
    fs::write(&path, agent.done(&format!("advise -o yaml {target}"))).unwrap();
    agent.done(&format!("check {}", path.display()));
    fs::rename(path, agent.policy_path("advice")).unwrap();
}

fn top_and_the_metrics_show_a_pod_that_throttles_its_container() {
    let agent = Agent::start("");
    let pod = agent.limited_pod("web", &Resources { cpu_quota: 5000, ..usual() });
    let mut app = pod.run("app", Resources { cpu_quota: -1, ..usual() });
    app.order("hog 8").unwrap();
    app.order("spin").unwrap();
    let row = wait_for("throttling", || {
        let row = serde_json::from_str::<Value>(&agent.done("top -o json")).unwrap()[0].take();
        if row["pod_throttled_percent"].as_u64() > Some(50) { Ok(row) } else { Err(row) }
    });
    assert_eq!(row["throttled_percent"], Value::Null);
    assert!(agent.metric("cpu_throttled_periods_total pod=\"web\" container=\"\"") > 0);
    agent.assert_no_series("cpu_throttled_periods_total container=\"app\"");
    let has_peak = !is_v2() || app.path("memory.peak").exists();
    assert_eq!(row["memory_peak_bytes"].as_i64() > Some(8 * MI), has_peak);
    assert_eq!(agent.series("memory_peak_bytes container=\"app\"").len(), usize::from(has_peak));
}

fn a_throttled_container_is_advised_burst_that_can_be_applied() {
    let agent = Agent::start("");
    let size = Resources { cpu_quota: 20_000, ..usual() };
    let pod = agent.limited_pod("web", &size);
    let mut app = pod.run("app", size);
    let found = wait_for("a finding", || {
        app.order("spikes 30").unwrap();
        let found = advice(&agent, "shop/web");
        if kinds(&found) == ["throttled"] { Ok(found) } else { Err(found) }
    });
    assert!(
        found["findings"][0]["evidence"][1].as_str().unwrap().contains("under a limit of 200m")
    );
    assert!(agent.done("advise").contains("shop/web/app: throttled"));
    assert_eq!(app.read(files().burst), "0");
    apply(&agent, "shop/web");
    agent.expect_state(&app.id, files().burst, "enforced");
    assert_eq!(pod.cgroup.read(files().burst), "20000");
}

fn a_slow_start_is_advised_a_boost_and_a_calm_container_nothing() {
    let agent = Agent::start("");
    let size = Resources { cpu_quota: 2000, ..usual() };
    let mut slow = agent.limited_pod("slow", &size).run("app", size.clone());
    let _calm = agent.limited_pod("calm", &usual()).run("app", usual());
    slow.order("work 120").unwrap();
    until("a finding", || kinds(&advice(&agent, "")) == ["slow-start"]);
    let of_calm = advice(&agent, "shop/calm/app");
    assert!(
        kinds(&of_calm).is_empty()
            && of_calm["notes"][0].as_str().unwrap().contains("too little data")
    );
    assert!(agent.refused("advise shop/clam").contains("did you mean \"shop/calm\""));

    apply(&agent, "shop/slow");
    agent.expect_events("policy", 1);
    agent.limited_pod("slow", &size).run("app", size).expect(files().quota, 8000);
}

fn a_cache_that_a_neighbour_evicts_is_advised_protection() {
    let agent = Agent::start("--tiers");
    let mut web = agent.limited_pod("web", &usual()).run("app", usual());
    web.parent().parent().parent().write("memory.max", 64 * MI);
    let mut batch = agent.limited_pod("batch", &with_memory(32)).run("app", with_memory(32));
    let mut other = agent.limited_pod("other", &with_memory(256)).run("app", with_memory(256));
    let reread = format!("dd if=/data/{} of=/dev/null bs=64k", web.id);
    web.read_file(24).unwrap();
    other.read_file(160).unwrap();
    web.order(&reread).unwrap();
    assert!(kinds(&advice(&agent, "shop/web")).contains(&"reclaimed"));

    // A container that only ever hits its own limit loses nothing to neighbours.
    other.exit();
    batch.read_file(64).unwrap();
    batch.order(&reread.replace(&web.id, &batch.id)).unwrap();
    assert!(!kinds(&advice(&agent, "shop/batch")).contains(&"reclaimed"));
    apply(&agent, "shop/web");
    until("protection", || web.read("memory.low").parse::<i64>().unwrap() >= 24 * MI);
}

fn a_stall_is_advised_a_higher_value() {
    let agent = Agent::with_policy("container: {memory: {high: 32Mi}}");
    let mut app = agent.limited_pod("web", &with_memory(128)).run("app", with_memory(128));
    app.order("take 50").unwrap();
    until("the finding", || kinds(&advice(&agent, "shop/web")).contains(&"stalled"));
    app.order("free").unwrap();
    apply(&agent, "shop/web");
    until("a higher value", || {
        app.read("memory.high").parse().is_ok_and(|high: i64| high > 32 * MI)
    });
}

/// The kernel logs the statistics of ten kills in 5 s at most, so no other scenario may kill meanwhile.
fn an_oom_kill_has_its_usage_and_is_advised_a_higher_limit() {
    let agent = Agent::start("");
    let mut app = agent.limited_pod("web", &usual()).run("app", usual());
    let shared = agent.folder.join("shared");
    app.order(&format!("dd if=/dev/zero of={} bs=1M count=16", shared.display())).unwrap();
    let mut kills = 0;
    let kill = wait_for("a kill with statistics", || {
        app.order("hog 100").unwrap();
        kills += 1;
        let kill = agent.expect_events("oom", kills).pop().unwrap();
        if kill["usage"].is_object() { Ok(kill) } else { Err(kill) }
    });
    let mebibytes = |value: &Value| (value.as_i64().unwrap() + MI / 2) / MI;
    let [total, anon, cache, shmem] =
        ["total", "anon", "cache", "shmem"].map(|part| mebibytes(&kill["usage"][part]));
    assert!(total == 64 && (44..=48).contains(&anon) && cache == 0 && shmem == 16, "{kill}");
    assert!((44..=56).contains(&mebibytes(&kill["victims"][0]["rss"])), "{kill}");
    assert!(agent.done("events --type oom").contains("; anon "));

    // The advice outlasts the container.
    app.exit();
    until("the container to end", || agent.containers().is_empty());
    let patch = json!({"spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": "96Mi"}}}]}});
    assert_eq!(advice(&agent, "shop/web/app")["findings"][0]["pod_patch"], patch);
    assert!(
        agent
            .done("advise")
            .contains("kubectl patch --namespace shop pod web --subresource resize")
    );
}
