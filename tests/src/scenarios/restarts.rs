//! The agent's own death and return.

use crate::harness::{Agent, Hook, MI, Runtime, files, usual, with_memory};

super::scenarios! {
    after_a_crash_everything_is_enforced_again_with_no_hook,
    what_was_acknowledged_survives_a_crash_at_any_step,
    a_reboot_drops_the_containers_and_keeps_the_history,
    a_second_agent_leaves_the_first_alone,
}

fn after_a_crash_everything_is_enforced_again_with_no_hook() {
    let agent =
        Agent::with_policy("container: {cpu: {limit: 50%}}, pod: {unified: {pids.max: 200}}");
    let pod = agent.pod("web");
    let (app, mut resized, mut gone) =
        (pod.run("app", usual()), pod.run("resized", usual()), pod.run("gone", usual()));
    app.assert_drift_count(0);

    agent.kill();
    assert_eq!(app.read(files().quota), "25000");
    app.overwrite(files().quota, files().max);
    pod.cgroup.overwrite("pids.max", "max");
    resized.update(&with_memory(96));
    gone.exit();
    let mut missed = pod.run("missed", usual());
    agent.launch(None);

    assert_eq!(
        [app.read(files().quota), pod.cgroup.read("pids.max"), resized.read(files().memory)],
        ["25000", "200", "100663296"]
    );
    // The third is the policy's quota, which that resize overwrote.
    assert!(
        agent.expect_events("drift", 4)[1..]
            .iter()
            .all(|event| event["writer"].is_object() && event["action"] == "repaired")
    );
    agent.expect_metric("gc_total trigger=\"sweep\"", 1);
    assert_eq!(
        agent.containers().iter().map(|container| container.container.as_str()).collect::<Vec<_>>(),
        ["app", "resized"]
    );
    for (container, memory) in [(&app, 64 * MI), (&resized, 96 * MI)] {
        container.overwrite(files().memory, 32 * MI);
        container.expect(files().memory, memory);
    }

    missed.hook(Hook::PreUpdate);
    missed.expect(files().quota, 25_000);
    assert_eq!(agent.metric("late_containers_total"), 1);
}

fn what_was_acknowledged_survives_a_crash_at_any_step() {
    let agent = Agent::with_policy("container: {cpu: {limit: 50%}, hugetlb: {2MB: 2Mi}}");
    let mut app = agent.pod("web").container("app", usual(), Runtime::default());
    for hook in [Hook::PreCreate, Hook::PreStart] {
        app.hook(hook);
        agent.kill();
        if hook == Hook::PreStart {
            app.make();
        }
        agent.launch(None);
    }
    assert_eq!([app.read(files().quota), app.read(files().huge)], ["25000", "2097152"]);
    app.hook(Hook::PostStart);
    app.wait_for_window();
    app.assert_drift_count(0);

    agent.set_policy("p", None);
    app.expect(files().quota, 50_000);
    app.expect(files().huge, "max");
}

fn a_reboot_drops_the_containers_and_keeps_the_history() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", usual());
    app.assert_drift_count(0);
    agent.terminate();
    assert_eq!(app.read(files().quota), "50000");

    agent.launch(Some("after-reboot"));
    assert_eq!((agent.metric("pods"), agent.containers().len()), (0, 0));
    assert_eq!(agent.expect_events("drift", 1)[0]["id"], app.id);
}

fn a_second_agent_leaves_the_first_alone() {
    let agent = Agent::start("");
    let elsewhere = agent.folder.join("other").display().to_string();
    for (flags, cause) in [
        (String::new(), "another agent is using"),
        (format!(" --state-dir {elsewhere}"), "another agent is listening"),
    ] {
        let second = agent.cli(&format!("run --observer inotify{flags}"));
        assert_eq!(second.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&second.stderr).contains(cause), "{second:?}");
    }
    assert!(std::os::unix::net::UnixStream::connect(agent.folder.join("hooks.sock")).is_ok());
    agent.pod("web").run("app", usual()).assert_drift_count(0);
}
