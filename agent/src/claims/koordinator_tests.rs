//! Koordinator's conventions, from labels and annotations to the values that are desired.

use std::collections::BTreeMap;

use cgwarden_model::{
    identity::{Level, Qos},
    policy::{Amounts, Annotations, Declared, NodeInfo, PodSpec, Subject, koordinator::Topology},
    setting::{Curve, File, Limit, Node, Resources, Settings},
};

use super::{claim::Claimed, *};
use crate::{
    clock::Time,
    ledger::{CgroupState, Creation, DesiredSettings, RuntimeValues},
};

const SPEC: &str = "node.koordinator.sh/extended-resource-spec";
const STATUS: &str = "scheduling.koordinator.sh/resource-status";

struct Case {
    options: NodeOptions,
    node: NodeInfo,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
    spec: Option<PodSpec>,
    qos: Option<Qos>,
}

impl Case {
    fn new(class: &str, annotations: &[(&str, &str)]) -> Self {
        Self {
            options: NodeOptions { koordinator: Conventions::Followed, ..NodeOptions::default() },
            node: NodeInfo::default(),
            labels: [("koordinator.sh/qosClass".into(), class.into())].into(),
            annotations: Annotations::example(annotations),
            spec: None,
            qos: None,
        }
    }

    fn node(&mut self) -> &mut NodeInfo {
        &mut self.node
    }

    fn context(&self) -> NodeContext {
        let mut context = NodeContext::example_with(self.options.clone(), Node::example_v2(), &[]);
        context.set_cluster(self.node.clone());
        context
    }

    fn subject<'a>(&'a self, level: Level<&'a str>) -> Subject<'a> {
        let Self { labels, annotations, spec, qos, .. } = self;
        Subject {
            labels,
            annotations,
            spec: spec.as_ref(),
            qos: *qos,
            level,
            ..NodeContext::example_subject()
        }
    }

    fn container(&self, name: &str, quota: i64) -> String {
        show(&self.context().example_desired(&self.subject(Level::Container(name)), &asking(quota)))
    }

    /// Returns what a container adds to its pod's derived claim on a file.
    fn need_of_pod(&self, name: &str, quota: i64, file: File) -> Limit {
        let (context, subject) = (self.context(), self.subject(Level::Container(name)));
        rank(&context.example_inputs(&subject, &asking(quota))).needs.enforced[&file.into()].amount
    }

    fn pod(&self, members: &[(&str, i64)]) -> String {
        let creation = |(name, quota): &(&str, i64)| Creation {
            name: (*name).into(),
            attempt: 0,
            id: None,
            runtime: asking(*quota),
            time: Time::ZERO,
        };
        let (context, creations): (_, Vec<_>) =
            (self.context(), members.iter().map(creation).collect());
        let (state, files) = (&CgroupState::default(), &Settings::new());
        let cgroup = Claimed::Pod { members: Vec::new(), state, files, creations: &creations };
        show(
            &rank(&Inputs {
                cgroup,
                ..context.example_inputs(&self.subject(Level::Pod), &RuntimeValues::default())
            })
            .desired,
        )
    }
}

fn asking(cpu_quota: i64) -> RuntimeValues {
    let mut runtime = RuntimeValues::default();
    runtime.absorb(&Resources { cpu_quota, cpu_period: 100_000, ..Resources::default() });
    runtime
}

/// Koordinator's claims.
fn show(desired: &DesiredSettings) -> String {
    let claims = desired.iter().filter_map(|(key, desired)| {
        let text = match (&desired.unmet, &desired.winner) {
            (Some(unmet), _) => unmet.status.state.name().to_owned(),
            (_, Some(claim)) if claim.manager.to_string() == "koordinator" => {
                key.print(&claim.value, Curve::Linear)
            }
            _ => return None,
        };
        Some(format!("{key}={}", text.trim_end_matches(" 100000")))
    });
    claims.collect::<Vec<_>>().join(" ")
}

fn batch(name: &str, request: &str, limits: &str) -> String {
    format!(
        r#""{name}": {{"requests": {{"kubernetes.io/batch-cpu": "{request}"}}, "limits": {{{limits}}}}}"#
    )
}

fn best_effort(containers: &[String]) -> Case {
    Case::new("BE", &[(SPEC, &format!(r#"{{"containers": {{{}}}}}"#, containers.join(",")))])
}

const ONE_CPU_1GI: &str = r#""kubernetes.io/batch-cpu": 1000, "kubernetes.io/batch-memory": "1Gi""#;

#[test]
fn a_batch_container_without_limits_leaves_itself_and_its_pod_unlimited() {
    let case = best_effort(&[batch("a", "500", ONE_CPU_1GI), batch("b", "500", "")]);
    assert_eq!(case.container("a", 0), "cpu.weight=20 cpu.max=100000 memory.max=1073741824");
    assert_eq!(case.container("b", 0), "cpu.weight=20");
    assert_eq!(case.container("b", 200_000), "cpu.weight=20 cpu.max=max");
    assert_eq!(case.pod(&[]), "cpu.weight=39 cpu.max=max memory.max=max");
}

#[test]
fn a_batch_quota_is_never_below_the_kernel_s_floor() {
    for (limit, ratio, quota) in
        [("5", 1000, 1000), ("5", 2000, 1000), ("1k", 1000, 100_000), ("1k", 2000, 50_000)]
    {
        let mut case =
            best_effort(&[batch("a", "0", &format!(r#""kubernetes.io/batch-cpu": "{limit}""#))]);
        case.node().cpu_ratio = Some(ratio);
        assert_eq!(case.container("a", 0), format!("cpu.weight=1 cpu.max={quota}"));
    }
}

#[test]
fn a_batch_pod_covers_a_container_that_its_annotation_leaves_out() {
    let case = best_effort(&[batch("app", "1k", ONE_CPU_1GI)]);
    assert_eq!(case.container("sidecar", 200_000), "");
    assert_eq!(case.pod(&[("app", 200_000)]), "cpu.weight=39 cpu.max=100000 memory.max=1073741824");
    assert_eq!(
        case.pod(&[("app", 200_000), ("sidecar", 200_000)]),
        "cpu.weight=39 cpu.max=300000 memory.max=max"
    );
}

#[test]
fn an_init_container_counts_alone_with_the_sidecars_before_it() {
    let declare = |name: &str, is_init, cpu, memory| {
        let amounts =
            Amounts { batch_cpu: Some(cpu), batch_memory: Some(memory), ..Amounts::default() };
        Declared { name: name.into(), is_init, requests: amounts, limits: amounts }
    };
    let containers = vec![
        declare("sidecar", false, 100, 8 << 20),
        declare("setup", true, 2000, 8 << 20),
        declare("app", false, 500, 16 << 20),
    ];
    let case =
        Case { spec: Some(PodSpec { containers, ..PodSpec::default() }), ..Case::new("BE", &[]) };
    assert_eq!(case.container("setup", 0), "cpu.weight=79 cpu.max=200000 memory.max=8388608");
    assert_eq!(case.pod(&[]), "cpu.weight=82 cpu.max=210000 memory.max=25165824");
}

#[test]
fn a_pod_limit_too_small_for_a_sandbox_is_held_back() {
    let amounts = Amounts { batch_memory: Some(8192), ..Amounts::default() };
    let app = Declared { name: "app".into(), is_init: false, requests: amounts, limits: amounts };
    let spec = PodSpec { containers: vec![app], ..PodSpec::default() };
    let case = Case { spec: Some(spec), ..Case::new("BE", &[]) };
    assert_eq!(case.container("app", 0), "cpu.weight=1 memory.max=8192");
    assert_eq!(case.pod(&[]), "cpu.weight=1 cpu.max=max memory.max=deferred");
}

#[test]
fn nothing_counts_without_the_flag_the_class_or_good_json() {
    let mut case = best_effort(&[batch("a", "500", ONE_CPU_1GI)]);
    case.options.koordinator = Conventions::Ignored;
    assert_eq!(case.container("a", 0), "");
    let case = Case { labels: BTreeMap::new(), ..best_effort(&[batch("a", "500", ONE_CPU_1GI)]) };
    assert_eq!(case.container("a", 0), "");
    let case = Case::new("BE", &[(SPEC, "{"), (STATUS, r#"{"cpuset": "x"}"#)]);
    assert_eq!(
        (case.container("a", 0), case.annotations.problems(true).count()),
        (String::new(), 2)
    );
}

#[test]
fn a_pinned_pod_has_no_quota_and_its_memory_is_bound_on_request() {
    let mut case =
        Case::new("LSR", &[(STATUS, r#"{"cpuset": "2", "numaNodeResources": [{"node": 0}]}"#)]);
    assert_eq!(case.container("app", 100_000), "cpu.max=max cpuset.cpus=2");
    assert_eq!(case.pod(&[]), "cpu.max=max");
    case.options.koordinator = Conventions::FollowedWithNumaMemory;
    assert_eq!(case.container("app", 0), "cpuset.cpus=2 cpuset.mems=0");
}

#[test]
fn each_class_gets_its_pool() {
    let on_node_1 = r#"{"numaNodeResources": [{"node": 1, "resources": {"cpu": "1"}}]}"#;
    for (class, status, manager, qos, expected) in [
        ("LS", "{}", "static", Qos::Burstable, "cpuset.cpus=1-2,4-5"),
        ("LS", on_node_1, "none", Qos::Burstable, "cpuset.cpus=4-5"),
        ("BE", on_node_1, "none", Qos::BestEffort, "cpuset.cpus=4-7"),
        ("SYSTEM", "{}", "none", Qos::Burstable, "cpuset.cpus=0"),
        ("BE", "{}", "none", Qos::BestEffort, ""),
        ("", "{}", "static", Qos::Burstable, ""),
        ("", "{}", "none", Qos::Burstable, "cpuset.cpus=1-2,4-5"),
    ] {
        let published = [
            (
                "node.koordinator.sh/cpu-shared-pools",
                r#"[{"node":0,"cpuset":"1-2"},{"node":1,"cpuset":"4-5"}]"#,
            ),
            (
                "node.koordinator.sh/be-cpu-shared-pools",
                r#"[{"socket":1,"node":1,"cpuset":"4-7"}]"#,
            ),
            ("node.koordinator.sh/system-qos-resource", r#"{"cpuset":"0","cpusetExclusive":true}"#),
            ("kubelet.koordinator.sh/cpu-manager-policy", &format!(r#"{{"policy":"{manager}"}}"#)),
        ];
        let mut case = Case { qos: Some(qos), ..Case::new(class, &[(STATUS, status)]) };
        assert_eq!(case.container("app", 0), "");
        case.node().topology =
            Topology::new(&published.map(|(name, text)| (name.into(), text.into())).into()).ok();
        assert_eq!(case.container("app", 0), expected, "{class} {status} {manager}");
    }
}

#[test]
fn normalization_and_burst_come_to_one_quota_and_a_burst_within_it() {
    let mut case = Case::new("LS", &[("koordinator.sh/cpuBurst", r#"{"policy": "auto"}"#)]);
    assert_eq!(case.container("app", 100_000), "cpu.max.burst=100000");
    let desired =
        case.context().example_desired(&case.subject(Level::Container("app")), &asking(100_000));
    assert!(
        desired[&File::CpuBurst.into()]
            .winner
            .as_ref()
            .unwrap()
            .note
            .as_ref()
            .unwrap()
            .contains("clamped")
    );
    case.node().cpu_ratio = Some(1200);
    assert_eq!(case.container("app", 200_000), "cpu.max=166667 cpu.max.burst=166667");
    assert_eq!(case.need_of_pod("app", 200_000, File::CpuBurst), Limit::At(166_667));
}

#[test]
fn memory_qos_needs_the_request() {
    let qos = r#"{"minLimitPercent": 50, "lowLimitPercent": 25, "throttlingPercent": 80, "wmarkRatio": 95}"#;
    let mut case = Case::new("LS", &[("koordinator.sh/memoryQOS", qos)]);
    assert_eq!(
        case.container("app", 0),
        "memory.min=unresolved memory.low=unresolved memory.high=unresolved"
    );
    let memory = |bytes| Amounts { memory: Some(bytes), ..Amounts::default() };
    let app = Declared {
        name: "app".into(),
        is_init: false,
        requests: memory(1 << 30),
        limits: memory(2 << 30),
    };
    case.spec = Some(PodSpec { containers: vec![app], ..PodSpec::default() });
    assert_eq!(
        case.container("app", 0),
        "memory.min=536870912 memory.low=536870912 memory.high=1932734464"
    );
    for file in [File::MemoryMin, File::MemoryLow] {
        assert_eq!(case.need_of_pod("app", 0, file), Limit::At(1 << 29));
    }
}

#[test]
fn memory_qos_takes_an_ordinary_sidecar_s_own_request_in_a_batch_pod() {
    let mut case = Case::new("BE", &[("koordinator.sh/memoryQOS", r#"{"minLimitPercent": 50}"#)]);
    let declared =
        |name: &str, requests| Declared { name: name.into(), requests, ..Declared::default() };
    let containers = vec![
        declared("app", Amounts { batch_memory: Some(4 << 30), ..Amounts::default() }),
        declared("proxy", Amounts { memory: Some(1 << 30), ..Amounts::default() }),
    ];
    case.spec = Some(PodSpec { containers, ..PodSpec::default() });
    assert_eq!(case.container("proxy", 0), "memory.min=536870912");
}

#[test]
fn a_container_s_own_oom_score_wins() {
    let case = Case::new(
        "",
        &[
            ("koordinator.sh/oom-score-adj", "-500"),
            ("koordinator.sh/oom-score-adj-spec", r#"{"app": 7}"#),
        ],
    );
    let score = |name| {
        case.context().oom_score_adj(&case.subject(Level::Container(name))).map(|(_, score)| score)
    };
    assert_eq!((score("app"), score("log")), (Some(7), Some(-500)));
}
