//! Input past the limits, strangers at the sockets, directories that are not what they seem, and what root may still do.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
};

use nix::mount::{self, MsFlags};

use crate::harness::{Agent, Cgroup, Hook, MI, Runtime, files, until, usual};

super::scenarios! {
    input_past_each_limit_is_refused_under_a_memory_cap,
    only_root_is_served_and_the_agent_keeps_two_capabilities,
    a_directory_with_another_mounted_on_it_is_not_written,
    every_thread_has_the_seccomp_filter_unless_it_is_turned_off,
}

fn every_thread_has_the_seccomp_filter_unless_it_is_turned_off() {
    for (flags, mode) in [("--seccomp on", 2), ("--seccomp off", 0)] {
        let agent = Agent::start(flags);
        agent.pod("web").run("app", usual()).assert_drift_count(0);
        let threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap();
        let statuses =
            threads.filter_map(|one| fs::read_to_string(one.unwrap().path().join("status")).ok());
        let modes: Vec<_> =
            statuses.map(|text| text.contains(&format!("Seccomp:\t{mode}\n"))).collect();
        assert!(modes.len() > 5 && !modes.contains(&false), "{flags}: {modes:?}");
    }
}

fn input_past_each_limit_is_refused_under_a_memory_cap() {
    let agent = Agent::start("--observer inotify --max-containers 3");
    let cap = Cgroup::make(&format!("/cap{}", agent.number));
    cap.write(files().memory, 96 * MI);
    cap.write(files().swap, if crate::harness::is_v2() { 0 } else { 96 * MI });
    cap.add_process(agent.pid());
    let pod = agent.pod("web");
    let app = pod.run("app", usual());

    let aliases = (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, level| {
        format!("{text}a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)
    });
    for (name, text, cause) in [
        ("large", "#".repeat(8 << 20), "larger than 1 MiB"),
        ("deep", "[".repeat(100_000), "exceeds the limits"),
        ("aliases", aliases, "exceeds the limits"),
        (
            "many",
            (0..2001)
                .map(|number| Agent::policy_text(&format!("p{number}"), ""))
                .collect::<Vec<_>>()
                .join("---\n"),
            "at most 2000 documents",
        ),
    ] {
        fs::write(agent.policy_path(name), text).unwrap();
        until(name, || {
            agent
                .events("warning")
                .iter()
                .any(|event| [name, cause].iter().all(|text| event.to_string().contains(text)))
        });
        fs::remove_file(agent.policy_path(name)).unwrap();
    }
    agent.expect_metric("policies", 0);

    let request = || pod.container("other", usual(), Runtime::default()).request;
    let (mut huge, mut labelled, mut unified) = (request(), request(), request());
    huge.container_envs.insert("A".into(), "x".repeat(5 << 20));
    assert!(
        agent
            .container_hook(Hook::PreCreate, huge)
            .unwrap_err()
            .message()
            .contains("the limit is: 4194304 bytes")
    );
    labelled.pod_labels.insert("a".into(), "x".repeat(65 << 10));
    unified
        .container_resources
        .as_mut()
        .unwrap()
        .unified
        .extend((0..20_000).map(|number| (format!("k{number}"), "1".into())));
    for (request, cause) in [
        (labelled, Some("over 64 KiB of labels")),
        (unified, Some("over 256 unified values")),
        (request(), None),
        (request(), Some("3 containers are tracked already")),
    ] {
        let reply = agent.container_hook(Hook::PreStart, request.clone()).unwrap();
        assert_eq!(reply.container_resources, request.container_resources);
        cause.map(|cause| agent.expect_event("warning", cause));
    }
    for name in ["second", "third", "fourth"] {
        agent.pod(name);
    }
    agent.expect_event("warning", "3 pods are tracked already");
    app.assert_drift_count(0);
}

fn only_root_is_served_and_the_agent_keeps_two_capabilities() {
    let agent = Agent::start("");
    let stranger = || {
        String::from_utf8(agent.command(None).arg("get").uid(1000).output().unwrap().stderr)
            .unwrap()
    };
    assert!(stranger().contains("only root may use"));
    // Even if the file's mode lets others in.
    fs::set_permissions(agent.folder.join("admin.sock"), fs::Permissions::from_mode(0o666))
        .unwrap();
    assert!(!stranger().is_empty() && agent.log().contains("a user other than root"));

    agent.pod("web").run("app", usual()).assert_drift_count(0);
    for thread in fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        // CAP_BPF and CAP_DAC_OVERRIDE.
        let lines = [
            "CapPrm:\t0000008000000002",
            "CapEff:\t0000008000000002",
            "CapBnd:\t0000008000000002",
            "NoNewPrivs:\t1",
        ];
        assert!(lines.iter().all(|line| status.contains(line)), "{status}");
    }
}

fn a_directory_with_another_mounted_on_it_is_not_written() {
    let agent = Agent::prepare("--observer inotify");
    agent.launch(None);
    let (pod, system) =
        (agent.pod("web"), Cgroup::make(&format!("/system{}.slice/sshd.service", agent.number)));
    let (replaced, other) = (pod.run("replaced", usual()), pod.run("other", usual()));
    let directory = |cgroup: &Cgroup| cgroup.path("pids.max").parent().unwrap().to_owned();
    mount::mount(
        Some(&directory(&system)),
        &directory(&replaced),
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap();

    agent.set_policy("p", Some("container: {unified: {pids.max: 64}}"));
    other.expect("pids.max", 64);
    until("the agent to give it up", || {
        agent
            .containers()
            .iter()
            .all(|container| container.id != replaced.id || container.state == "refused")
    });
    assert_eq!(system.read("pids.max"), "max");
    mount::umount(&directory(&replaced)).unwrap();
}
