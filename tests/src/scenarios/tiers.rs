//! Memory protection, which only has its effect if the pod and its tiers have it too.

use crate::harness::{Agent, Cgroup, Container, MI, drop_page_cache, usual, with_memory};

super::scenarios! {
    protection_keeps_a_cache_from_its_neighbour_only_with_tiers needs V2AndSolitude,
    memory_min_keeps_a_cache_when_the_whole_node_reclaims needs V2AndSolitude,
    a_tier_never_goes_below_the_administrators_value_and_gets_it_back needs V2,
    an_agent_without_the_flag_puts_the_tiers_back needs V2,
    a_pod_past_max_protected_gets_memory_low_until_there_is_room needs V2,
    protection_is_unsupported_on_v1_and_no_tier_is_written needs V1,
}

/// Returns a container's QoS tier and `kubepods`. Kubelet's cgroup root above them gets protection,
/// as it needs from the administrator.
fn tiers_of(container: &Container<'_>) -> [Cgroup; 2] {
    let tier = container.parent().parent();
    for file in ["memory.min", "memory.low"] {
        tier.parent().parent().write(file, "max");
    }
    [tier.clone(), tier.parent()]
}

fn protection_keeps_a_cache_from_its_neighbour_only_with_tiers() {
    let cached = |flags: &str| {
        let agent = Agent::start(flags);
        agent.set_policy(
            "p",
            Some("selector: {matchLabels: {app: web}}, container: {memory: {low: 32Mi}}"),
        );
        let mut web = agent.limited_pod("web", &usual()).run("app", usual());
        let [tier, kubepods] = tiers_of(&web);
        kubepods.write("memory.max", 64 * MI);
        let state = if flags.is_empty() { "ineffective" } else { "enforced" };
        let reason = agent.expect_state(&web.id, "memory.low", state).reason;
        assert_eq!(reason.is_some_and(|reason| reason.contains("--tiers")), flags.is_empty());
        assert_eq!(web.parent().read("memory.low"), (32 * MI).to_string());
        assert_eq!(tier.read("memory.low") == "0", flags.is_empty());

        drop_page_cache();
        web.read_file(24).unwrap();
        let mut batch = agent.limited_pod("batch", &with_memory(256)).run("app", with_memory(256));
        batch.read_file(160).unwrap();
        web.stat("memory.stat", "file") / MI
    };
    let (without, with) = (cached(""), cached("--tiers"));
    assert!(
        without < 20 && with >= 23,
        "{without} MiB stay without the flag, and {with} MiB with it"
    );
}

fn a_tier_never_goes_below_the_administrators_value_and_gets_it_back() {
    let agent = Agent::start("--tiers");
    let one = agent.limited_pod("one", &usual()).run("app", usual());
    let [tier, kubepods] = tiers_of(&one);
    kubepods.write("memory.low", 40 * MI);
    agent.set_policy("p", Some("container: {memory: {low: 32Mi}}"));
    tier.expect("memory.low", 32 * MI);
    let ancestors = agent.explain("shop/one/app").ancestors;
    assert_eq!(
        ancestors.iter().map(|one| &one.cgroup).collect::<Vec<_>>(),
        [&one.parent().0, &tier.0, &kubepods.0]
    );
    assert_eq!(ancestors[1].settings[0].claims[0].reason(), "it follows the pod shop/one");
    agent.expect_state(&one.id, "memory.low", "enforced");
    assert_eq!(kubepods.read("memory.low"), (40 * MI).to_string());

    let mut two = agent.limited_pod("two", &usual()).run("app", usual());
    kubepods.expect("memory.low", 64 * MI);
    tier.overwrite("memory.low", 8 * MI);
    tier.expect("memory.low", 64 * MI);
    agent.kill();
    two.exit();
    agent.launch(None);
    tier.expect("memory.low", 32 * MI);
    kubepods.expect("memory.low", 40 * MI);

    assert!(agent.done("restore").contains(&tier.0));
    let values = [&one.parent(), &tier, &kubepods].map(|cgroup| cgroup.read("memory.low"));
    assert_eq!(values, [0, 8 * MI, 40 * MI].map(|bytes| bytes.to_string()));
    agent.assert_no_series("drift_total");
}

fn an_agent_without_the_flag_puts_the_tiers_back() {
    let mut agent = Agent::start("--tiers");
    agent.set_policy("p", Some("container: {memory: {min: 8Mi}}"));
    let (tiers, _workload) = {
        let mut app = agent.limited_pod("web", &usual()).run("app", usual());
        (tiers_of(&app), app.workload.take())
    };
    let expect = |bytes: i64| tiers.each_ref().map(|tier| tier.expect("memory.min", bytes));
    expect(8 * MI);
    agent.terminate();
    agent.flags.clear();
    agent.launch(None);
    expect(0);
}

fn a_pod_past_max_protected_gets_memory_low_until_there_is_room() {
    let agent = Agent::start("--tiers --max-protected 48Mi");
    agent.set_policy("p", Some("container: {memory: {min: 32Mi}}"));
    let [mut early, late] =
        ["early", "late"].map(|name| agent.limited_pod(name, &usual()).run("app", usual()));
    let [_, kubepods] = tiers_of(&early);
    // The order of the pods is stored.
    agent.kill();
    agent.launch(None);
    agent.expect_state(&early.id, "memory.min", "enforced");
    let reason = agent.expect_state(&late.id, "memory.min", "ineffective").reason.unwrap();
    assert!(reason.contains("48Mi of --max-protected"), "{reason}");
    for (file, late_has) in [("memory.min", 0), ("memory.low", 32 * MI)] {
        late.expect(file, late_has);
        kubepods.expect(file, 32 * MI);
    }

    early.exit();
    agent.expect_state(&late.id, "memory.min", "enforced");
    late.expect("memory.min", 32 * MI);
    kubepods.expect("memory.low", 0);
}

fn protection_is_unsupported_on_v1_and_no_tier_is_written() {
    let agent = Agent::start("--tiers");
    agent.set_policy("p", Some("container: {memory: {low: 32Mi}}"));
    let app = agent.limited_pod("web", &usual()).run("app", usual());
    assert_eq!(
        agent.expect_state(&app.id, "memory.low", "unsupported").reason(),
        "cgroup v1 has no such file"
    );
    assert_eq!(agent.explain(&app.id).ancestors, []);
    agent.expect_metric("settings_unenforced reason=\"unsupported\"", 1);
}

/// The multi-generational LRU does not hold `memory.low` when the whole node reclaims, so the manual
/// advises `memory.min` for that.
fn memory_min_keeps_a_cache_when_the_whole_node_reclaims() {
    let agent = Agent::start("--tiers");
    agent.set_policy(
        "p",
        Some("selector: {matchLabels: {app: web}}, container: {memory: {min: 75%}}"),
    );
    let mut web = agent.limited_pod("web", &usual()).run("app", usual());
    tiers_of(&web);
    agent.expect_state(&web.id, "memory.min", "enforced");
    let mut plain = agent.limited_pod("plain", &usual()).run("app", usual());
    let mut batch = agent.limited_pod("batch", &with_memory(4096)).run("app", with_memory(4096));
    for (container, mebibytes) in [(&mut web, 32), (&mut plain, 32), (&mut batch, 1200)] {
        container.read_file(mebibytes).unwrap();
    }
    let [with, without] = [&web, &plain].map(|one| one.stat("memory.stat", "file") / MI);
    assert!(
        with >= 31 && without < 20,
        "{with} MiB stay with protection, and {without} MiB without"
    );
    std::fs::remove_file(format!("/data/{}", batch.id)).unwrap();
}
