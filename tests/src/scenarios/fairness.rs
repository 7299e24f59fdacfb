//! Priority levels that turn work away.

use cgwarden_proto::admin::GetRequest;
use serde_json::json;

use crate::harness::{Agent, MI, files, until, usual};

super::scenarios! {
    a_rejected_repair_is_still_made_and_a_rejected_command_says_so,
}

fn a_rejected_repair_is_still_made_and_a_rejected_command_says_so() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let apps: Vec<_> = (0..6).map(|number| pod.run(&format!("app{number}"), usual())).collect();
    let strict = json!({"type": "Limited", "limited": {"assuredConcurrencyShares": 1, "limitResponse": {"type": "Reject"}}});
    for name in ["repair", "admin"] {
        agent.write_object(
            "flowcontrol.apiserver.k8s.io/v1beta2/PriorityLevelConfiguration",
            &json!({"name": name}),
            &strict,
        );
    }
    agent.expect_metric("level_seats level=\"admin\"", 1);
    agent.expect_metric("level_seats level=\"repair\"", 1);

    agent.while_frozen(|| apps.iter().for_each(|app| app.write(files().memory, 32 * MI)));
    for app in &apps {
        app.expect(files().memory, 64 * MI);
    }
    assert!(
        agent.metric("level_rejected_total level=\"repair\" reason=\"concurrency-limit\"") >= 1
    );

    until("two commands at once", || {
        let (mut first, mut second) = (agent.admin(), agent.admin());
        let answers = agent
            .runtime
            .block_on(async { tokio::join!(first.get(GetRequest {}), second.get(GetRequest {})) });
        [answers.0, answers.1].iter().any(|answer| {
            answer.as_ref().is_err_and(|status| status.code() == tonic::Code::ResourceExhausted)
        })
    });
    agent.expect_metric("level_running", 0);
    agent.expect_events("drift", 6);
}
