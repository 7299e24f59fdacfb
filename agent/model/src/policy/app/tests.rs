use serde_json::json;

use super::*;
use crate::policy::{Kind, Object};

const HEAD: &str = "label: {name: Db}, distroID: db, version: 1.0, configSchemaVersion: 8";

fn app(rest: &str) -> App {
    match Object::example(Kind::App, "db", &format!("{HEAD}, {rest}")).unwrap().0 {
        Object::App(app) => App::clone(&app),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_role_inherits_what_it_lacks_and_keeps_null_empty_and_zero() {
    let App { spec, .. } = app(
        "defaultImageRepoTag: db, defaultConfigPackage: {packageURL: 'file://a.tgz'}, defaultPersistDirs: [/data],
         defaultEventList: [configure], defaultMaxLogSizeDump: 9, config: {selectedRoles: [], roleServices: []},
         roles: [{id: a, cardinality: 1, persistDirs: null},
                 {id: b, cardinality: 0+, imageRepoTag: own, configPackage: null, persistDirs: [], eventList: [], maxLogSizeDump: 0}]",
    );
    let package = json!({"packageURL": "file://a.tgz", "useNewSetupLayout": false});
    assert_eq!(
        spec["roles"],
        json!([
            {"id": "a", "cardinality": "1", "imageRepoTag": "db", "configPackage": package, "persistDirs": ["/data"], "eventList": ["configure"], "maxLogSizeDump": 9},
            {"id": "b", "cardinality": "0+", "imageRepoTag": "own", "configPackage": null, "persistDirs": [], "eventList": [], "maxLogSizeDump": 0},
        ])
    );
    assert!(!spec.to_string().contains("default"));
    assert_eq!((&spec["version"], &spec["systemdRequired"]), (&json!("1.0"), &json!(false)));
}

#[test]
fn an_app_equals_the_form_in_which_a_cluster_stores_it() {
    let config = "config: {selectedRoles: [a], roleServices: []}";
    let written =
        app(&format!("{config}, defaultImageRepoTag: db, roles: [{{id: a, cardinality: 1}}]"));
    let stored = "systemdRequired: false, roles: [{id: a, cardinality: '1', imageRepoTag: db, configPackage: null, maxLogSizeDump: 256}]";
    assert_eq!(written, app(&format!("{config}, {stored}")));
    assert!(written.spec["roles"][0].get("eventList").is_none());
}

#[test]
fn minimums_are_split_into_those_that_a_cgroup_holds_and_the_rest() {
    let App { roles, .. } = app(
        "config: {selectedRoles: [], roleServices: []}, roles: [{id: a, cardinality: 1, imageRepoTag: db, minStorage: {size: 5Gi},
         minResources: {cpu: 0.5, memory: 1Gi, nvidia.com/gpu: 1, amd.com/gpu: 0, example.com/fpga: 2}}]",
    );
    assert_eq!((roles["a"].minimums.cpu, roles["a"].minimums.memory), (Some(500), Some(1 << 30)));
    assert_eq!(roles["a"].others, ["example.com/fpga 2", "nvidia.com/gpu 1", "storage 5Gi"]);
}

#[test]
fn every_error_is_reported_together() {
    let problems = Object::example(Kind::App, &"n".repeat(64),
        "label: {}, version: '', configSchemaVersion: 6, defaultConfigPackage: {packageURL: 'ftp://a.tgz'}, defaultPersistDirs: [/a/],
         defaultEventList: [reconnect], defaultMaxLogSizeDump: -1, capabilities: [''], systemdRequired: maybe, logoURL: 'https://a.gif',
         services: [{id: Web}, {id: ui, endpoint: {port: 0, isDashboard: true}}, {id: ui}],
         roles: [{id: -a, cardinality: 1++, imageRepoTag: x}, {id: b, cardinality: 1, containerSpec: {tty: true}, minStorage: {size: 1..0}},
                 {id: b, imageRepoTag: x, minResources: {cpu: two, example.com/x: many}}],
         config: {selectedRoles: [b, b, c], roleServices: [{roleID: b, serviceIDs: [ssh]}, {roleID: b}, {roleID: d, serviceIDs: []}]}",
    ).unwrap_err();
    let fields: Vec<_> = problems
        .iter()
        .map(|problem| problem.split(':').next().unwrap().trim_start_matches("spec."))
        .collect();
    let expected = "label.name distroID version configSchemaVersion defaultConfigPackage.packageURL defaultPersistDirs[0] defaultEventList[0]
        defaultMaxLogSizeDump capabilities[0] systemdRequired logoURL services[0].id services[1].endpoint.port roles[0].id roles[0].cardinality
        roles[1].minStorage.size roles[2].cardinality roles[2].minResources.cpu config.roleServices[1].serviceIDs roles[2] services[2]
        config.selectedRoles[1] config.selectedRoles[2] config.roleServices[1] config.roleServices[2] config.roleServices[0].serviceIDs[0]
        roles[1].containerSpec.tty roles[1].imageRepoTag roles[2].minResources.example.com/x services[1].endpoint.isDashboard metadata.name";
    assert_eq!(fields, expected.split_whitespace().collect::<Vec<_>>(), "{problems:#?}");
}

#[test]
fn an_unknown_field_is_kept_or_noted_as_a_cluster_keeps_or_drops_it() {
    let spec = format!(
        "{HEAD}, vendor: us, config: {{selectedRoles: [], roleServices: []}}, roles: [{{id: a, cardinality: 1, imageRepoTag: x, minResource: {{}}}}]"
    );
    let Ok((Object::App(app), notes)) = Object::example(Kind::App, "db", &spec) else { panic!() };
    assert_eq!(app.spec["vendor"], "us");
    assert_eq!(
        notes,
        ["spec.roles[0].minResource: is unknown, and ignored; did you mean minResources?"]
    );
}
