//! Policy files, and what they do to running and new containers.

use std::{fs, os::unix::fs::symlink};

use crate::harness::{Agent, Driver, Hook, MI, Resources, Runtime, files, usual};

super::scenarios! {
    changes_apply_live_and_removal_restores,
    a_broken_edit_keeps_the_last_good_version,
    a_config_map_is_followed_from_before_it_exists,
    selectors_and_canaries_choose_pods,
    an_audited_policy_is_reported_and_never_written,
    audit_mode_changes_nothing_at_all,
    fail_refuses_a_container_that_cannot_be_met,
    fail_gets_a_warning_where_the_proxy_ignores_it,
    injection_adds_to_new_pods_and_containers,
    pod_settings_are_enforced_and_caps_explained needs V2,
}

fn changes_apply_live_and_removal_restores() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", Resources { cpu_quota: 0, ..usual() });
    app.write("pids.max", 300);
    agent.set_policy(
        "low",
        Some("container: {cpu: {limit: 300m}, memory: {max: 48Mi}, unified: {pids.max: 100}}"),
    );
    agent.set_policy("high", Some("priority: 5, container: {memory: {max: 96Mi}}"));
    app.expect(files().memory, 96 * MI);
    assert_eq!(
        agent.expect_state(&app.id, files().memory, "enforced").managers,
        ["policy/high", "policy/low", "runtime"]
    );
    assert_eq!([app.read(files().quota), app.read("pids.max")], ["30000", "100"]);

    agent.set_policy("high", None);
    app.expect(files().memory, 48 * MI);
    agent.kill();
    fs::remove_file(agent.policy_path("low")).unwrap();
    agent.launch(None);
    assert_eq!(
        [files().memory, files().quota, "pids.max"].map(|file| app.read(file)),
        ["67108864", "max", "300"]
    );
    let restored = agent.expect_event("change", "restored");
    assert_eq!(restored["container"], "app");

    app.overwrite("pids.max", 301);
    app.overwrite(files().memory, 32 * MI);
    assert_eq!(agent.expect_events("drift", 1)[0]["file"], files().memory);
    assert_eq!(app.read("pids.max"), "301");
}

fn a_broken_edit_keeps_the_last_good_version() {
    let agent = Agent::with_policy("container: {unified: {pids.max: 100}}");
    let app = agent.pod("web").run("app", usual());
    agent.write_policy("p", "container: {unifed: {pids.max: 200}}");
    agent.expect_event(
        "warning",
        "p.yaml:4: spec.container: unknown field \\\"unifed\\\"; did you mean unified?",
    );
    assert_eq!((agent.metric("policy_errors"), agent.metric("policies")), (1, 1));

    agent.kill();
    fs::write(agent.policy_path("p"), "spec: {[").unwrap();
    agent.write_policy("q", "container: {cpu: {limit: 100m}}");
    app.overwrite("pids.max", 5000);
    agent.launch(None);
    assert_eq!([app.read("pids.max"), app.read(files().quota)], ["100", "10000"]);

    agent.write_policy("p", "container: {unified: {pids.max: 200}}");
    app.expect("pids.max", 200);
    assert_eq!(agent.metric("policy_errors"), 0);
}

fn a_config_map_is_followed_from_before_it_exists() {
    let agent = Agent::prepare("");
    let directory = agent.folder.join("policies");
    fs::remove_dir(&directory).unwrap();
    agent.launch(None);
    let app = agent.pod("web").run("app", usual());

    // As kubelet does it: a new folder, and one rename that switches every file to it.
    for limit in [100, 200] {
        let version = directory.join(format!("..{limit}"));
        fs::create_dir_all(&version).unwrap();
        let text =
            Agent::policy_text("p", &format!("container: {{unified: {{pids.max: '{limit}'}}}}"));
        fs::write(
            version.join("p.yaml"),
            format!("\u{feff}---\n{text}---\n").replace('\n', "\r\n"),
        )
        .unwrap();
        symlink(&version, directory.join("..data_tmp")).unwrap();
        fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
        if limit == 100 {
            symlink("..data/p.yaml", directory.join("p.yaml")).unwrap();
        }
        app.expect("pids.max", limit);
    }
    assert_eq!((agent.metric("policies"), agent.metric("policy_errors")), (1, 0));
}

fn selectors_and_canaries_choose_pods() {
    let selector = |percent| {
        format!(
            "selector: {{namespaces: [shop], matchLabels: {{app: web}}, qosClasses: [Burstable], containers: [app], percent: {percent}}}"
        )
    };
    let agent =
        Agent::with_policy(&format!("{}, container: {{cpu: {{limit: 100m}}}}", selector(50)));
    let others = [agent.pod("db").run("app", usual()), agent.pod("web").run("logs", usual())];
    let start = |_| {
        let mut app = agent.pod("web").container("app", usual(), Runtime::default());
        app.make();
        app.hook(Hook::PostStart);
        app
    };
    let fleet: Vec<_> = (0..30).map(start).collect();
    fleet.iter().for_each(crate::harness::Container::wait_for_window);
    let chosen = fleet.iter().filter(|app| app.read(files().quota) == "10000").count();
    assert!((3..=27).contains(&chosen), "{chosen}");

    agent.set_policy("p", Some(&format!("{}, container: {{cpu: {{limit: 100m}}}}", selector(100))));
    for app in &fleet {
        app.expect(files().quota, 10_000);
    }
    assert!(others.iter().all(|other| other.read(files().quota) == "50000"));
}

fn an_audited_policy_is_reported_and_never_written() {
    let agent = Agent::with_policy(
        "mode: Audit, container: {memory: {max: 32Mi}, oomScoreAdj: 5}, inject: {env: {A: b}}",
    );
    let app = agent.pod("web").run("app", usual());
    assert_eq!((app.resources(), app.request.container_envs.len()), (&usual(), 0));
    let setting = agent.expect_state(&app.id, files().memory, "audit");
    assert_eq!([setting.wanted.unwrap(), setting.actual.unwrap()], ["33554432", "67108864"]);
    let event = agent.expect_events("audit", 1).remove(0);
    assert_eq!(
        [&event["manager"], &event["wanted"], &event["found"]],
        ["policy/p", "33554432", "67108864"]
    );

    // The runtime's value beneath it is still kept.
    app.overwrite(files().memory, 48 * MI);
    app.expect(files().memory, 64 * MI);
}

fn audit_mode_changes_nothing_at_all() {
    let agent = Agent::start("--mode audit --gc-grace 0s");
    agent.set_policy("p", Some("failurePolicy: Fail, container: {cpuset: {cpus: 77}, unified: {pids.max: 64}}, inject: {env: {A: b}}"));
    let pod = agent.pod("web");
    let mut app = pod.run("app", usual());
    assert_eq!((app.resources(), app.request.container_envs.len()), (&usual(), 0));
    app.overwrite(files().quota, 70_000);
    assert_eq!(agent.expect_events("drift", 1)[0]["action"], "reported");
    assert_eq!([app.read(files().quota), app.read("pids.max")], ["70000", "max"]);

    app.workload = None;
    app.hook(Hook::PostStop);
    agent.expect_metric("containers", 0);
    pod.run("later", usual());
    assert!(app.exists());
}

fn fail_refuses_a_container_that_cannot_be_met() {
    let agent = Agent::start("--hook-failure-policy fail");
    let registration =
        || fs::read_to_string(agent.folder.join("hookserver.d/cgwarden.json")).unwrap();
    assert!(registration().contains("\"Fail\""));
    let create = |namespace: &str| {
        let mut pod = agent.unannounced_pod("web", Driver::Systemd);
        pod.request.pod_meta.as_mut().unwrap().namespace = namespace.into();
        pod.container("app", usual(), Runtime::default()).try_hook(Hook::PreCreate)
    };
    agent.set_policy("p", Some("container: {cpuset: {cpus: 77}}"));
    create("shop").unwrap();

    for (container, cause) in [
        ("cpuset: {cpus: 77}", "77 goes beyond this node's 0-1"),
        ("hugetlb: {16GB: 0}", "unsupported"),
    ] {
        agent.set_policy("p", Some(&format!("failurePolicy: Fail, container: {{{container}}}")));
        let refusal = create("shop").unwrap_err();
        assert!(
            refusal.message().starts_with("policy/p cannot be met")
                && refusal.message().contains(cause),
            "{refusal}"
        );
        create("kube-system").unwrap();
    }
    agent.set_policy("p", Some("failurePolicy: Fail, selector: {namespaces: [kube-system]}, container: {cpuset: {cpus: 77}}"));
    create("kube-system").unwrap_err();
    agent.set_policy(
        "p",
        Some("failurePolicy: Fail, container: {cpuset: {cpus: 1}, hugetlb: {2MB: 2Mi}}"),
    );
    create("shop").unwrap();

    agent.terminate();
    assert!(registration().contains("\"Ignore\""));
}

fn fail_gets_a_warning_where_the_proxy_ignores_it() {
    let fail = "failurePolicy: Fail, container: {cpuset: {cpus: 1}}";
    let agent = Agent::with_policy(fail);
    agent.set_policy("lenient", Some("container: {unified: {pids.max: 64}}"));
    agent.set_policy("audited", Some(&format!("mode: Audit, {fail}")));
    agent.set_policy("later", Some(fail));
    let warnings = agent.events("warning");
    let warned: Vec<_> = warnings
        .iter()
        .filter_map(|warning| warning["message"].as_str()?.split_once(" says failurePolicy: Fail"))
        .map(|(policy, _)| policy)
        .collect();
    assert_eq!(warned, ["policy p", "policy later"]);
}

fn injection_adds_to_new_pods_and_containers() {
    let agent = Agent::with_policy(
        "container: {oomScoreAdj: -5}, inject: {env: {GOGC: 80}, annotations: {a: b}, podLabels: {c: d}, podAnnotations: {e: f}}",
    );
    let pod = agent.unannounced_pod("web", Driver::Cgroupfs);
    let sandbox = agent.pod_starts(pod.request.clone());
    assert_eq!(
        format!("{:?} {:?}", sandbox.labels, sandbox.annotations),
        r#"{"app": "web", "c": "d"} {"e": "f"}"#
    );

    let mut app = pod.container("app", usual(), Runtime::default());
    app.request.container_envs.insert("HOME".into(), "/".into());
    let app = app.started();
    assert_eq!(
        format!("{:?} {:?}", app.request.container_envs, app.request.container_annotations),
        r#"{"GOGC": "80", "HOME": "/"} {"a": "b"}"#
    );
    assert_eq!(agent.expect_state(&app.id, "oom_score_adj", "enforced").actual.unwrap(), "-5");

    agent.set_policy("p", Some("container: {oomScoreAdj: 7}"));
    assert_eq!(agent.expect_state(&app.id, "oom_score_adj", "deferred").actual.unwrap(), "-5");
}

fn pod_settings_are_enforced_and_caps_explained() {
    let agent = Agent::with_policy(
        "pod: {memory: {swap: 8Mi}}, container: {memory: {high: 80%, low: 16Mi, swap: 4Mi, oomGroup: true}, cpu: {limit: 1}}",
    );
    let pod = agent.pod("web");
    pod.cgroup.write("cpu.max", 60_000);
    let app = pod.run("app", usual());
    assert_eq!(
        ["memory.high", "memory.low", "memory.swap.max", "memory.oom.group"]
            .map(|file| app.read(file)),
        ["53686272", "16777216", "4194304", "1"]
    );
    assert!(
        agent
            .expect_state(&app.id, "memory.low", "ineffective")
            .reason
            .unwrap()
            .contains("every ancestor")
    );
    assert_eq!(
        agent.expect_state(&app.id, "cpu.max", "ineffective").effective.unwrap(),
        "60000 100000"
    );

    pod.cgroup.write("cpu.max", 100_000);
    agent.expect_state(&app.id, "cpu.max", "enforced");
    assert_eq!(
        agent.expect_state("shop/web", "cpu.max", "followed").actual.unwrap(),
        "100000 100000"
    );

    pod.cgroup.overwrite("memory.swap.max", "max");
    pod.cgroup.expect("memory.swap.max", 8 * MI);
    let event = agent.expect_events("drift", 1).remove(0);
    assert!(event["pod"] == "web" && event["container"].is_null(), "{event}");
}
