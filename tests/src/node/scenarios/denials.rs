//! `onForeignWrite: Deny` and the pinned observer, beside the real kubelet, runtime and systemd.

use serde_json::json;

use crate::{
    harness::{MI, files, until, wait_for},
    node::{
        cluster::{add_policy, agent_address, delete_policy, get, restart_agent, sh, try_sh},
        pod::Pod,
    },
};

pub fn a_pod_starts_is_resized_and_stops_under_deny_through_restarts() {
    let container = json!({"cpu": {"limit": "50%"}, "memory": {"max": "50%"}});
    add_policy("guarded", json!({"container": container, "onForeignWrite": "Deny"}));
    let start = |name| Pod::run(name, "guarded", ":");
    let expect = |pod: &Pod, quota: i64, mebibytes: i64| {
        pod.expect(&[(files().quota, &quota), (files().memory, &(mebibytes * MI))]);
        pod.settle();
        pod.expect_state("onForeignWrite", "enforced");
        let write =
            format!("echo {} > {}", mebibytes * MI, pod.inner.path(files().memory).display());
        let in_session =
            format!("systemd-run --quiet --scope --slice user.slice bash -c '{write}'");
        until("a login session to be denied", || {
            try_sh(&in_session).is_err_and(|error| error.contains("not permitted"))
        });
    };
    let pod = start("guarded");
    expect(&pod, 25_000, 32);
    pod.resize("800m", "128Mi");
    expect(&pod, 40_000, 64);

    sh("systemctl daemon-reload; systemctl restart containerd kubelet");
    let second = start("guarded-too");
    pod.resize("300m", "96Mi");
    expect(&pod, 15_000, 48);
    expect(&second, 25_000, 32);
    // A service of the host may write, and is repaired.
    second.inner.write(files().quota, 7000);
    second.inner.expect(files().quota, 25_000);

    let drifts = [pod.events("drift"), second.events("drift")].concat();
    let denied: Vec<_> = drifts.iter().filter(|event| event["action"] == "denied").collect();
    assert!(!denied.is_empty() && denied.iter().all(|event| event["writer"]["comm"] == "bash"));
    let status = get("/api/v1/namespaces/default/pods/guarded")["status"].take();
    assert_eq!(status["containerStatuses"][0]["restartCount"], 0);
    let cgroups = [pod.scope.parent(), second.scope.parent()];
    drop((pod, second));
    until("the pods to stop", || cgroups.iter().all(|cgroup| !cgroup.exists()));
    delete_policy("guarded");
}

pub fn a_write_and_a_kill_while_the_agent_is_away_are_named() {
    add_policy("away", json!({"container": {"unified": {"pids.max": 512}}}));
    let pod = Pod::run("away", "away", ":");
    pod.expect(&[("pids.max", &512)]);
    pod.settle();
    let (pids, procs) =
        (pod.inner.path("pids.max"), pod.inner.path(files().memory).with_file_name("cgroup.procs"));
    // Cgroup v1 kills one process at a time, and would begin with another if that had a higher score.
    let hog = format!(
        "echo 1000 > /proc/self/oom_score_adj; echo $$ > {}; exec dd if=/dev/zero of=/dev/null bs=96M count=1",
        procs.display()
    );
    let address = agent_address();
    restart_agent(&address, &format!("echo 7 > {}", pids.display()));
    let drift = wait_for("the drift", || pod.events("drift").pop().ok_or(()));
    assert_eq!(drift["writer"]["comm"], "bash");
    // On cgroup v2 the kill takes the whole container with it.
    restart_agent(&address, &format!("bash -c '{hog}' || true"));
    let oom = wait_for("the kill", || pod.events("oom").pop().ok_or(()));
    assert_eq!(pod.events("oom").len(), 1);
    let victims = oom["victims"].as_array().unwrap();
    assert!(victims.iter().any(|victim| victim["comm"] == "dd"), "{oom}");
    delete_policy("away");
}
