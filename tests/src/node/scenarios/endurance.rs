//! A crowded node through many restarts, and the program as `cargo install` makes it.

use serde_json::{Value, json};

use crate::{
    harness::{Agent, Driver, MI, until_eq, usual},
    node::{
        cluster::{
            add_policy, agent_address, delete_policy, events, expect_readiness, get, restart_agent,
            sh, without_api,
        },
        pod::Pod,
    },
};

/// With more, kubelet and the control plane fall behind under emulation.
const RESIDENTS: usize = 12;
const CROWD: &str = "/api/v1/namespaces/default/pods?labelSelector=app=crowd";

pub fn twelve_restarts_and_an_outage_lose_no_setting_and_fail_no_pod() {
    add_policy(
        "crowd",
        json!({"container": {"cpu": {"limit": "50%"}, "memory": {"high": "75%", "swap": "8Mi"}}}),
    );
    let manifest = |number: usize| Pod::manifest(&format!("crowd-{number}"), "crowd", "");
    // They come and go one by one: all at once, they starve an emulated node past its own timeouts.
    let mut pods: Vec<_> = (0..RESIDENTS).map(|number| Pod::start(&manifest(number))).collect();
    let (address, earlier) = (agent_address(), events("--type drift").len());
    let expect = |pods: &[Pod]| {
        for pod in pods {
            pod.expect(&[
                ("cpu.max", &25_000),
                ("memory.high", &(48 * MI)),
                ("memory.swap.max", &(8 * MI)),
            ]);
        }
        assert_first_starts(pods.len());
    };
    expect(&pods);
    for round in 0..6 {
        sh("systemctl restart containerd");
        expect_readiness(&address, 200);
        // It starts while the agent is away, or just as that returns.
        Pod::submit(&manifest(RESIDENTS + round));
        if round == 3 {
            without_api(|| {
                restart_agent(&address, "");
                expect(&pods);
            });
        } else {
            restart_agent(&address, "");
        }
        pods.push(Pod::running(&manifest(RESIDENTS + round)));
        expect(&pods);
    }
    let failures = get("/api/v1/namespaces/default/events?fieldSelector=reason=Failed");
    assert!(!failures.to_string().contains("crowd-"), "{failures:#}");
    assert_eq!(events("--type drift")[earlier..], [] as [Value; 0]);
    delete_policy("crowd");
    while let Some(pod) = pods.pop() {
        drop(pod);
        until_eq("the crowd's size", &Some(pods.len()), || {
            get(CROWD)["items"].as_array().map(Vec::len)
        });
    }
}

/// At least so many pods of the crowd have a container, and none has needed a second one.
fn assert_first_starts(least: usize) {
    let crowd = get(CROWD);
    let statuses: Vec<_> = crowd["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|pod| {
            Some((&pod["metadata"]["name"], pod["status"]["containerStatuses"].get(0)?))
        })
        .collect();
    assert!(statuses.len() >= least, "{crowd:#}");
    for (name, status) in statuses {
        assert_eq!(status["restartCount"], 0, "{name}: {status:#}");
    }
}

pub fn the_program_from_cargo_install_does_the_main_job() {
    let mut agent = Agent::prepare("--kubernetes off --dbus-socket off");
    agent.program = "/payload/installed/bin/cgwarden".into();
    agent.write_policy("p", "container: {memory: {high: 75%}}");
    agent.launch(None);
    let mut app = agent.unannounced_pod("web", Driver::Cgroupfs).run("app", usual());
    app.write("memory.high", "max");
    app.expect("memory.high", 48 * MI);
    assert_eq!(agent.expect_events("drift", 1)[0]["writer"]["comm"], "node");
    app.exit();
    agent.expect_metric("containers", 0);
}
