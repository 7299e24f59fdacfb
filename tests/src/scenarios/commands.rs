//! The commands that talk to a running agent.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::harness::{Agent, files, usual};

super::scenarios! {
    get_explain_and_events_answer_people_and_programs,
    hostile_names_stay_text,
}

fn get_explain_and_events_answer_people_and_programs() {
    let agent = Agent::with_policy("container: {memory: {max: 50%}}");
    let parsed = |arguments: &str| serde_json::from_str::<Value>(&agent.done(arguments)).unwrap();
    assert_eq!(parsed("get -o json"), json!([]));
    let (app, other) = (agent.pod("web").run("app", usual()), agent.pod("db").run("app", usual()));

    let listed = json!({"namespace": "shop", "pod": "web", "container": "app", "id": app.id, "cgroup": app.cgroup.0, "state": "enforced"});
    assert_eq!(parsed("get -o json")[1], listed);
    assert!(
        agent
            .done("get")
            .ends_with(&format!("shop       web  app        {}  enforced\n", &app.id[..12]))
    );

    let explained = parsed("explain shop/web/app -o json");
    assert_eq!(explained, parsed(&format!("explain {} -o json", &app.id[..8])));
    let memory = explained["settings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|setting| setting["file"] == files().memory)
        .unwrap();
    let fields = ["wanted", "actual", "effective", "managers", "state", "reason"]
        .map(|field| memory[field].clone());
    assert_eq!(
        json!(fields),
        json!(["33554432", "33554432", "33554432", ["policy/p", "runtime"], "enforced", null])
    );
    let text = agent.done("explain shop/web").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        text.contains("32Mi 32Mi 32Mi enforced policy/p > runtime")
            && text.starts_with("Pod shop/web"),
        "{text}"
    );

    let mistyped = agent.cli("explain shop/wbe");
    assert_eq!(mistyped.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&mistyped.stderr).contains("did you mean \"shop/web\"?"),
        "{mistyped:?}"
    );
    assert_eq!(agent.cli("explain a/b/c/d").status.code(), Some(2));

    app.assert_drift_count(0);
    let mut following = agent
        .command(None)
        .args(["events", "-f", "--type", "drift", "-o", "json", "shop/web"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(following.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(lines.next().unwrap()["file"], files().quota);
    other.assert_drift_count(1);
    app.overwrite(files().weight, 9);
    assert_eq!(lines.next().unwrap()["file"], files().weight);
    // A closed pipe ends it quietly.
    drop(lines);
    app.assert_drift_count(3);
    assert!(following.wait().unwrap().success());

    assert_eq!(agent.done("events --type drift --since 1h shop/db/app").lines().count(), 1);
    assert_eq!(agent.done("events --type drift --since 0s"), "");
}

fn hostile_names_stay_text() {
    let agent = Agent::start("");
    let app = agent.pod("a\"} 1\n\x1b[2J'; --\\").run("app", usual());
    for index in 0..30 {
        let file = [files().quota, files().weight, files().memory][index % 3];
        let script = format!(
            "printf 'w\\033\\n\"{index}' > /proc/$$/comm; echo {} > {}",
            [7000, 7, 1 << 25][index % 3],
            app.path(file).display()
        );
        assert!(Command::new("/bin/sh").args(["-c", &script]).status().unwrap().success());
        agent.expect_events("drift", index + 1);
    }
    let (_, metrics) = agent.http("/metrics").unwrap();
    assert!(
        metrics
            .lines()
            .all(|line| line.is_empty() || line.starts_with("# ") || line.starts_with("cgwarden_"))
    );
    assert_eq!(
        (agent.metric("drift_total"), agent.metric("drift_total writer=\"other\"")),
        (30, 6)
    );
    assert_eq!(agent.done("events --type drift").lines().count(), 30);
    assert!(agent.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
    for text in [
        metrics,
        agent.log(),
        agent.done("get"),
        agent.done("events"),
        agent.done(&format!("explain {}", app.id)),
    ] {
        assert!(!text.contains('\x1b'), "{text}");
    }
}
