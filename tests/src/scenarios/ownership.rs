//! Operators' claims, pauses and restores, through the command line.

use std::{collections::BTreeMap, fs};

use cgwarden_proto::hooks::HugepageLimit;
use serde_json::{Value, json};

use crate::harness::{Agent, Cgroup, Driver, MI, Resources, Runtime, files, usual, with_memory};

super::scenarios! {
    a_forced_claim_ends_with_its_ttl_and_the_first_comes_back,
    apply_is_all_or_nothing_and_releases_what_it_omits,
    with_pod_lifts_the_pod_until_a_resize,
    an_immutable_setting_resists_policies_and_force,
    a_pause_lets_hand_edits_stand,
    diff_foresees_and_changes_nothing,
    restore_leaves_what_no_agent_would_have,
}

fn a_forced_claim_ends_with_its_ttl_and_the_first_comes_back() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", usual());
    let refusal = agent.refused("set shop/web/app memory.max=48Mi --manager alice");
    assert!(
        refusal.contains("conflict with \"runtime\" at 2")
            && refusal.contains("memory.max is 64Mi"),
        "{refusal}"
    );
    agent.done("set shop/web/app memory.max=48Mi --manager alice --force-conflicts --reason INC-7");
    assert_eq!(app.read(files().memory), (48 * MI).to_string());
    agent.done("set shop/web/app memory.max=48Mi --manager carol");

    let refusal = agent.refused("set shop/web/app memory.max=32Mi --manager bob");
    assert!(
        refusal.contains("2 conflicts")
            && refusal.contains("\"alice\"")
            && refusal.contains("\"carol\""),
        "{refusal}"
    );
    agent.done("set shop/web/app memory.max=32Mi --manager bob --force-conflicts --ttl 1h");
    agent.kill();
    agent.launch(None);
    let setting = agent.expect_state(&app.id, files().memory, "enforced");
    assert_eq!(setting.managers, ["bob", "carol", "alice", "runtime"]);
    assert!(agent.done("explain shop/web/app").contains("because: INC-7"));

    agent.done("set shop/web/app memory.max=32Mi --manager bob --ttl 2s");
    app.expect(files().memory, 48 * MI);
    let change = agent.expect_event("change", "the claim of bob expired");
    assert_eq!(
        [&change["from"], &change["to"]],
        [&json!((32 * MI).to_string()), &json!((48 * MI).to_string())]
    );
    app.assert_drift_count(0);
}

fn apply_is_all_or_nothing_and_releases_what_it_omits() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", usual());
    let path = agent.folder.join("claims.yaml");
    let command = format!("apply shop/web/app -f {} --manager ci", path.display());
    fs::write(&path, "pids.max: 50\ncpu.max: 250m\n").unwrap();
    agent.refused(&command);
    assert!(
        agent
            .done(&format!("{command} --force-conflicts --dry-run -o json"))
            .contains("\"to\": \"25000")
    );
    assert_eq!([app.read("pids.max"), app.read(files().quota)], ["max", "50000"]);

    fs::write(
        &path,
        "\u{feff}pids.max: 50\r\ncpu.max: \"500m\"\r\nio.max: \"259:0 wiops=100\"\r\n",
    )
    .unwrap();
    agent.done(&command);
    assert_eq!(app.read("pids.max"), "50");
    let explained: Value =
        serde_json::from_str(&agent.done("explain shop/web/app -o json")).unwrap();
    let [ours, theirs] = [0, 1].map(|index| &explained["managedFields"][index]);
    assert_eq!(
        [&ours["manager"], &ours["operation"], &theirs["manager"], &theirs["operation"]],
        ["ci", "Apply", "runtime", "Update"]
    );
    let fields = |entry: &Value| entry["fieldsV1"]["f:containers"][r#"k:{"name":"app"}"#].clone();
    let quota = format!("f:{}", files().quota);
    assert_eq!(
        [&fields(ours)["f:pids.max"], &fields(ours)[&quota], &fields(theirs)[&quota]],
        [&json!({}); 3]
    );
    assert!(fields(ours).to_string().contains(r#"k:{\"device\":\"259:0\"}"#), "{ours}");

    fs::write(&path, "cpu.max: 500m").unwrap();
    agent.done(&command);
    assert_eq!(app.read("pids.max"), "max");
    assert!(agent.refused("unset shop/web/app cpu.max").contains("did you mean --manager ci?"));
    assert!(agent.refused("set shop/wep/app pids.max=5").contains("did you mean \"shop/web/app\""));
    let typo = agent.cli("set shop/web/app memory.mxa=1Gi");
    assert!(
        typo.status.code() == Some(2)
            && String::from_utf8_lossy(&typo.stderr).contains("did you mean memory.max")
    );
}

fn with_pod_lifts_the_pod_until_a_resize() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    pod.cgroup.write(files().memory, 80 * MI);
    let mut app = pod.run("app", usual());
    let command = "set shop/web/app memory.max=128Mi --force-conflicts";
    assert!(agent.refused(command).contains("128Mi is above the pod's 80Mi"));
    agent.done(&format!("{command} --with-pod"));
    assert_eq!(
        [pod.cgroup.read(files().memory), app.read(files().memory)],
        [144, 128].map(|n| (n * MI).to_string())
    );

    app.exit();
    let mut app = pod.run("app", usual());
    assert_eq!(app.read(files().memory), (128 * MI).to_string());
    app.update(&Resources { cpu_quota: 20_000, ..usual() });
    app.expect(files().memory, 128 * MI);

    // Kubelet raises the pod first, with no hook.
    pod.cgroup.write(files().memory, 112 * MI);
    pod.cgroup.expect(files().memory, 176 * MI);
    app.update(&with_memory(96));
    app.expect(files().memory, 96 * MI);
    pod.cgroup.expect(files().memory, 112 * MI);
    assert_eq!(agent.expect_event("operator", "resized")["file"], "memory.max");
    agent.assert_no_series("drift_total");
}

fn an_immutable_setting_resists_policies_and_force() {
    let agent =
        Agent::with_policy("container: {cpuset: {cpus: 0}}, immutable: [cpuset.cpus, pids.max]");
    let pod = agent.pod("web");
    let app = pod.run("app", usual());
    for change in ["cpuset.cpus=1", "pids.max=max"] {
        assert!(
            agent
                .refused(&format!("set shop/web/app {change} --force-conflicts"))
                .contains("policy/p made it immutable")
        );
    }
    agent.done("set shop/web/app cpuset.cpus=0");
    agent.done("unset shop/web/app cpuset.cpus");
    agent.set_policy("p", Some("container: {cpuset: {cpus: 1}}"));
    agent.expect_state(&app.id, "cpuset.cpus", "refused");
    assert_eq!([app.read("cpuset.cpus"), pod.run("new", usual()).read("cpuset.cpus")], ["0", "1"]);

    agent.set_policy("q", Some("container: {cpuset: {cpus: 0-1}}"));
    agent.expect_event(
        "warning",
        "policy/q and policy/p have the same priority and disagree on cpuset.cpus",
    );
}

fn a_pause_lets_hand_edits_stand() {
    let agent = Agent::start("");
    let [web, db] = ["web", "db"].map(|name| agent.pod(name).run("app", usual()));
    agent.done("pause shop/web");
    web.overwrite(files().quota, 90_000);
    assert_eq!(agent.expect_events("drift", 1)[0]["action"], "reported");
    db.assert_drift_count(1);
    agent.kill();
    agent.launch(None);
    agent.expect_metric("pauses", 1);
    assert_eq!(
        (web.read(files().quota).as_str(), agent.containers()[1].state.as_str()),
        ("90000", "paused")
    );

    agent.done("resume shop/web");
    assert_eq!(web.read(files().quota), "50000");
    agent.done("pause --ttl 1h");
    db.overwrite(files().quota, 90_000);
    agent.expect_state(&db.id, files().quota, "paused");
    agent.done("pause --ttl 1s");
    db.expect(files().quota, 50_000);
}

fn diff_foresees_and_changes_nothing() {
    let agent = Agent::with_policy("container: {unified: {pids.max: 50}}");
    let mut app = agent.pod("web").run("app", usual());
    app.order("take 24").unwrap();
    agent.done(&format!("diff {}", agent.policy_path("p").display()));

    let draft = agent.folder.join("draft.yaml");
    fs::write(&draft, Agent::policy_text("p", "container: {memory: {max: 16Mi}}")).unwrap();
    let output = agent.cli(&format!("diff {} -o json", draft.display()));
    let changes: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let of = |file: &str| {
        changes
            .iter()
            .find(|change| change["file"] == file)
            .map(|change| json!([change["from"], change["to"], change["state"]]))
    };
    assert_eq!(
        of(files().memory),
        Some(json!([(64 * MI).to_string(), (16 * MI).to_string(), "deferred"]))
    );
    assert_eq!(of("pids.max"), Some(json!(["50", "max", "enforced"])));
    assert_eq!((output.status.code(), app.read("pids.max").as_str()), (Some(1), "50"));
}

/// Every file that can be set, in every hierarchy.
fn snapshot(cgroup: &Cgroup) -> BTreeMap<String, String> {
    let controllers = ["cpu.", "cpuset.", "memory.", "hugetlb.", "pids.", "io.", "blkio."];
    let folders =
        controllers.into_iter().filter_map(|name| fs::read_dir(cgroup.path(name).parent()?).ok());
    let settable = folders.flatten().flatten().filter(|file| {
        let (name, mode) =
            (file.file_name().into_string().unwrap(), file.metadata().unwrap().permissions());
        let counts = ["pressure", "peak", "usage", "failcnt", "oom_control"]
            .iter()
            .any(|word| name.contains(word));
        !mode.readonly()
            && !counts
            && controllers.iter().any(|controller| name.starts_with(controller))
    });
    let names = settable
        .filter(|file| fs::read(file.path()).is_ok())
        .map(|file| file.file_name().into_string().unwrap());
    names.map(|name| (name.clone(), cgroup.read(&name))).collect()
}

fn restore_leaves_what_no_agent_would_have() {
    let container = "cpu: {weight: 7, limit: 25%}, memory: {max: 50%, swap: 8Mi, high: 40%}, unified: {pids.max: 50}";
    let agent = Agent::with_policy(&format!(
        "container: {{{container}}}, pod: {{io: [{{device: /data, wiops: 50}}]}}"
    ));
    let hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 4 << 20 }];
    let resources = Resources { hugepage_limits, cpuset_cpus: "0-1".into(), ..usual() };
    let (pod, other) = (agent.pod("web"), agent.unannounced_pod("twin", Driver::Systemd));
    let twin = other.container("app", resources.clone(), Runtime::default());
    twin.make();
    for pod in [&pod, &other] {
        pod.cgroup.write(files().quota, 50_000);
    }
    let app = pod.run("app", resources);
    agent.done("set shop/web/app cpu.max=1 cpuset.cpus=1 --force-conflicts --with-pod");
    assert_ne!(snapshot(&app), snapshot(&twin));

    let report = agent.done("restore");
    assert_eq!((snapshot(&app), snapshot(&pod.cgroup)), (snapshot(&twin), snapshot(&other.cgroup)));
    assert!(report.contains("shop/web/app  cpu.max, memory."), "{report}");
    let registration = agent.folder.join("hookserver.d/cgwarden.json");
    agent.kill();
    agent.launch(None);
    assert!(!registration.exists() && snapshot(&app) == snapshot(&twin));

    agent.done("resume");
    app.expect("pids.max", 50);
    app.expect(files().huge, 4 * MI);
    agent.expect_state(&app.id, files().quota, "enforced");
    assert!(registration.exists());
}
