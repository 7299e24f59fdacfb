//! The main job on nodes of another shape: with systemd on cgroup v1, and inside a container.

use serde_json::json;

use crate::{
    harness::{MI, files, is_v2, until, wait_for},
    node::{
        cluster::{add_policy, agent_address, delete_policy, get, restart_agent, sh},
        pod::Pod,
        twin::run_untouched,
    },
};

pub fn a_policy_lasts_through_resizes_and_restarts_and_is_restored() {
    let pod = run_untouched(&Pod::manifest("web", "web", ""), |pod| pod.resize("400m", "96Mi"));
    add_policy(
        "web",
        json!({"container": {"cpu": {"limit": "50%", "burst": "10ms"}, "memory": {"max": "50%"}}}),
    );
    let expect = |quota: i64, mebibytes: i64| {
        let bytes = mebibytes * MI;
        pod.expect(&[(files().quota, &quota), (files().burst, &10_000), (files().memory, &bytes)]);
        pod.scope.parent().expect(files().burst, 10_000);
        pod.expect_property(&format!(
            "{}={bytes}",
            if is_v2() { "MemoryMax" } else { "MemoryLimit" }
        ));
    };
    expect(20_000, 48);
    pod.resize("800m", "128Mi");
    expect(40_000, 64);
    sh("systemctl daemon-reload; systemctl restart kubelet");
    restart_agent(&agent_address(), "");
    pod.resize("300m", "64Mi");
    expect(15_000, 32);
    pod.settle();
    assert_eq!(pod.events("drift").len(), 1, "{:#?}", pod.events("drift"));

    // This only ends once systemd has been told.
    sh("/payload/cgwarden restore");
    pod.expect(&[(files().quota, &30_000), (files().burst, &0), (files().memory, &(64 * MI))]);
    delete_policy("web");
    sh("/payload/cgwarden resume");
    let status = get("/api/v1/namespaces/default/pods/web")["status"].take();
    assert_eq!(status["containerStatuses"][0]["restartCount"], 0);
}

pub fn a_kill_at_a_policys_limit_names_the_process_and_says_that_the_container_died() {
    add_policy("greedy", json!({"container": {"memory": {"max": "24Mi"}}}));
    let script = "until [ -e /proc/1/root/dev/go ]; do sleep 1; done; exec dd if=/dev/zero of=/dev/null bs=48M count=1";
    let mut manifest = Pod::manifest("greedy", "greedy", script);
    manifest["spec"]["restartPolicy"] = json!("Never");
    let pod = Pod::start(&manifest);
    let procs = pod.inner.path(files().memory).with_file_name("cgroup.procs");
    let pid: u32 = sh(&format!("sort -n {} | head -1", procs.display())).parse().unwrap();
    sh(&format!("touch /proc/{pid}/root/dev/go"));
    let event = wait_for("the OOM event", || pod.events("oom").pop().ok_or(()));
    assert_eq!(
        json!([event["victims"][0]["pid"], event["fatal"], event["limits"][files().memory]]),
        json!([pid, true, (24 * MI).to_string()])
    );
    until("the pod to fail", || {
        get("/api/v1/namespaces/default/pods/greedy").to_string().contains("OOMKilled")
    });
    delete_policy("greedy");
}
