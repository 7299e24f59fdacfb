//! KubeDirector's roles and their minimums.

use serde_json::{Value, json};

use crate::harness::{Agent, Driver, MI, Pod, Resources, files, is_v2, usual, with_memory};

super::scenarios! {
    no_claim_takes_a_member_below_its_role,
    an_app_is_immutable_while_its_members_run,
}

const APP: &str = "kubedirector.hpe.com/v1beta1/KubeDirectorApp";

/// An app whose one role is `worker`.
pub fn app_spec(minimums: &Value) -> Value {
    json!({
        "label": {"name": "Database"}, "distroID": "db", "version": "1", "configSchemaVersion": 8, "defaultImageRepoTag": "db:1",
        "config": {"selectedRoles": ["worker"], "roleServices": []},
        "roles": [{"id": "worker", "cardinality": "1+", "minResources": minimums}],
    })
}

fn member<'a>(agent: &'a Agent, name: &str, catalog: &str) -> Pod<'a> {
    let mut pod = agent.unannounced_pod(name, Driver::Systemd);
    let labels = [("kdapp", "db"), ("role", "worker"), ("appCatalog", catalog)];
    pod.request
        .labels
        .extend(labels.map(|(name, value)| (format!("kubedirector.hpe.com/{name}"), value.into())));
    pod.request.annotations.insert("set.cgwarden.io/cpu.max".into(), "1000".into());
    agent.pod_starts(pod.request.clone());
    pod
}

fn no_claim_takes_a_member_below_its_role() {
    let agent = Agent::prepare("");
    agent.write_object(
        APP,
        &json!({"name": "db"}),
        &app_spec(&json!({"memory": "48Mi", "cpu": "400m", "nvidia.com/gpu": 1})),
    );
    agent.write_policy(
        "p",
        "container: {memory: {max: 16Mi}, cpu: {weight: 1}}, allowAnnotations: [cpu.max]",
    );
    agent.write_policy("q", "selector: {kubeDirector: {app: db, role: worker}}, container: {memory: {swap: 50% of role}}");
    agent.launch(None);
    let pod = member(&agent, "db-0", "local");
    let (app, sidecar) = (pod.run("app", usual()), pod.run("sidecar", usual()));
    let values = |app: &crate::harness::Cgroup| {
        [files().memory, files().quota, files().weight].map(|file| app.read(file))
    };
    let (floor_weight, least_weight) = if is_v2() { ("16", "1") } else { ("409", "10") };
    assert_eq!(app.resources().memory_limit_in_bytes, 48 * MI);
    assert_eq!(values(&app), [&(48 * MI).to_string(), "40000", floor_weight]);
    assert_eq!(values(&sidecar), [&(16 * MI).to_string(), "1000", least_weight]);
    app.expect(files().swap, if is_v2() { 24 * MI } else { 72 * MI });
    assert!(
        agent
            .expect_state(&app.id, files().memory, "ineffective")
            .reason()
            .contains("role worker needs at least 48Mi")
    );
    assert_eq!(
        agent.explain(&app.id).warnings,
        ["no cgroup can enforce role worker's minimum of nvidia.com/gpu 1"]
    );

    // A weight of 20 is above the floor on v2, and below it on v1.
    agent.done("set shop/db-0/app memory.max=20Mi cpu.max=450m cpu.weight=20 --force-conflicts");
    assert_eq!(
        values(&app),
        [(48 * MI).to_string().as_str(), "45000", if is_v2() { "20" } else { "409" }]
    );

    // A floor lifts nothing above what the runtime gave.
    let small = member(&agent, "db-1", "local")
        .run("app", Resources { cpu_quota: 20_000, ..with_memory(32) });
    assert_eq!(values(&small)[..2], [(32 * MI).to_string(), "20000".into()]);
    assert!(
        agent
            .done("explain shop/db-1/app")
            .contains("memory limit of 32Mi is already below role worker's minimum of 48Mi")
    );

    let stranger = agent.pod("web").run("app", usual());
    assert_eq!(
        stranger.read(files().swap),
        if is_v2() { "0".into() } else { (16 * MI).to_string() }
    );
}

fn an_app_is_immutable_while_its_members_run() {
    let agent = Agent::prepare("--kubedirector-namespace catalog");
    let write = |memory| {
        agent.write_object(
            APP,
            &json!({"name": "db", "namespace": "catalog"}),
            &app_spec(&json!({"memory": memory})),
        )
    };
    write("48Mi");
    agent.write_policy("p", "container: {memory: {max: 16Mi}}");
    agent.launch(None);
    let lost = member(&agent, "lost", "local").run("app", usual());
    assert!(
        agent
            .explain(&lost.id)
            .warnings
            .concat()
            .contains("no KubeDirectorApp db is known in shop")
    );
    let pod = member(&agent, "db-0", "system");
    let mut app = pod.run("app", usual());

    write("32Mi");
    agent.expect_event("warning", "KubeDirectorApp catalog/db was edited or deleted");
    agent.kill();
    agent.launch(None);
    assert!(agent.explain(&app.id).warnings.concat().contains("waits for its members"));
    assert_eq!(app.read(files().memory), (48 * MI).to_string());

    app.exit();
    pod.delete();
    agent.expect_metric("pods", 1);
    assert_eq!(
        member(&agent, "db-1", "system").run("app", usual()).read(files().memory),
        (32 * MI).to_string()
    );
}
