//! `top`, `doctor` and the completions.

use std::fs;

use serde_json::Value;

use crate::harness::{Agent, NriSocket, Resources, Terminal, files, usual};

super::scenarios! {
    top_sorts_filters_and_explains_in_a_terminal,
    doctor_works_with_and_without_an_agent,
}

fn top_sorts_filters_and_explains_in_a_terminal() {
    let agent = Agent::start("");
    let [mut busy, mut large] = ["busy", "large-with-a-long-name-6d4cf56db6-x7k2p"]
        .map(|name| agent.pod(name).run("app", usual()));
    busy.update(&Resources { cpu_quota: 5000, ..usual() });
    busy.order("spin").unwrap();
    large.order("hog 200").unwrap();
    large.order("take 32").unwrap();
    large.assert_drift_count(0);

    let mut command = agent.command(None);
    command.arg("top");
    let mut sizeless = Terminal::run(command, 0, 0);
    sizeless
        .expect("one table", |lines| lines.iter().any(|line| line.starts_with("shop/busy/app")));
    assert!(sizeless.process.wait().unwrap().success());

    for columns in [80, 140] {
        let mut command = agent.command(None);
        command.arg("top");
        let mut top = Terminal::run(command, columns, 24);
        let lines = top.expect("the busy one first", |lines| {
            lines[1].starts_with("shop/busy/app")
                && lines[1].contains("m/50m")
                && lines[1].split_whitespace().nth(2) != Some("0%")
        });
        let words: Vec<_> = lines[2].split_whitespace().collect();
        // A wide terminal has the pod's throttling and the burst before the memory, and the peak after it.
        let (memory, drift) = if columns > 80 { (5, 9) } else { (3, 6) };
        assert!(
            words[0].ends_with("x7k2p/app")
                && words[memory].ends_with("Mi/64Mi")
                && words[drift..drift + 2] == ["1", "1"],
            "{lines:#?}"
        );
        assert_eq!(
            (lines[0].contains("STATE"), words[0].contains('…')),
            (columns > 80, columns == 80)
        );

        top.press("ss");
        top.expect("the large one first", |lines| lines[1].starts_with("shop/large"));
        top.press("/BUS\r");
        top.expect("only the busy one", |lines| {
            lines[1].starts_with("shop/busy") && lines[2].trim().is_empty()
        });
        top.press("\r");
        top.expect("its explanation", |lines| {
            lines[0].starts_with("Container shop/busy/app")
                && lines.concat().contains(files().quota)
        });
        top.press("qq");
        assert!(top.process.wait().unwrap().success());
    }
    let rows: Value = serde_json::from_str(&agent.done("top large -o json")).unwrap();
    assert_eq!(
        [&rows[0]["oom_kills"], &rows[0]["memory_limit_bytes"], &rows[1]],
        [&1.into(), &(64 << 20).into(), &Value::Null]
    );
    assert!(
        !agent.done("top").contains('\x1b')
            && agent.done("completions bash").contains("--force-conflicts")
    );
}

fn doctor_works_with_and_without_an_agent() {
    let agent = Agent::prepare("");
    let examine = |confinement| {
        let output = agent.command(confinement).args(["doctor", "-o", "json"]).output().unwrap();
        let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            findings
                .iter()
                .all(|finding| (finding["state"] == "ok") == finding["advice"].is_null())
        );
        let find = move |check: &str| {
            let finding = findings.iter().find(|finding| finding["check"] == check).unwrap();
            format!(
                "{} {}",
                finding["state"].as_str().unwrap(),
                finding["detail"].as_str().unwrap()
            )
        };
        (output.status.code(), find)
    };
    fs::remove_dir(agent.folder.join("hookserver.d")).unwrap();
    let (code, found) = examine(Some("without-btf"));
    assert!(code == Some(1) && found("nri").starts_with("fail"));
    assert!(
        ["btf", "ebpf", "agent", "cri"].into_iter().all(|check| found(check).starts_with("warn"))
    );

    agent.launch(None);
    agent.pod("web").run("app", usual()).assert_drift_count(0);
    let _socket = NriSocket::open(&agent);
    let (code, found) = examine(None);
    assert_eq!((code, found("hugepages").as_str()), (Some(0), "ok 16Mi"));
    for check in [
        "btf",
        "ebpf cgroup_file_write",
        "ebpf mark_victim",
        "driver",
        "controllers",
        "swap",
        "nri",
        "agent",
    ] {
        assert!(found(check).starts_with("ok"), "{check}: {}", found(check));
    }
    assert_eq!(found("rivals"), "warn tuner caused 1 of the last hour's drifts");
}
