//! Tests of the way from policies and annotations to the desired values.

use cgwarden_model::{
    identity::PodUid,
    policy::{Amounts, Annotations, Declared, PodSpec, Subject},
    setting::{Curve, File, Key, Node, Resources},
};

use super::*;
use crate::{
    ledger::{Desired, RuntimeValues},
    plan::Mode,
};

/// Returns the desired value of one file of a container with half a CPU, 100Mi and CPUs 2-5.
fn desired(context: &NodeContext, file: &str) -> String {
    desired_of(&NodeContext::example_subject(), context, file)
}

fn desired_of(subject: &Subject<'_>, context: &NodeContext, file: &str) -> String {
    let mut runtime = RuntimeValues::default();
    runtime.absorb(&Resources {
        cpu_quota: 50_000,
        cpu_period: 100_000,
        memory: 100 << 20,
        cpus: "2-5".into(),
        ..Resources::default()
    });
    let desired = in_node_files(context.example_desired(subject, &runtime), context.node());
    let key = Key::try_from(file.to_owned()).unwrap();
    let Desired { winner: claim, unmet, .. } = &desired[&key];
    let claim =
        claim.iter().map(|c| format!("{} by {}", key.print(&c.value, Curve::Linear), c.manager));
    let unmet =
        unmet.iter().map(|unmet| format!("{} {}", unmet.manager, unmet.status.state.name()));
    claim.chain(unmet).collect::<Vec<_>>().join("; ")
}

fn on_v2(container: &str, file: &str) -> String {
    desired(
        &NodeContext::example(Node::example_v2(), &[&format!("container: {{{container}}}")]),
        file,
    )
}

#[test]
fn amounts_follow_the_runtime() {
    for (container, file, expected) in [
        ("memory: {high: 80%}", "memory.high", "83886080 by policy/p0"),
        ("memory: {max: 150%, swap: 50%}", "memory.swap.max", "52428800 by policy/p0"),
        ("memory: {low: 100% of request}", "memory.low", "policy/p0 unresolved"),
        ("hugetlb: {2MB: 50%}", "hugetlb.2MB.max", "policy/p0 unresolved"),
        ("hugetlb: {2MB: 5Mi}", "hugetlb.2MB.rsvd.max", "4194304 by policy/p0"),
        ("cpu: {limit: 1500m}", "cpu.max", "150000 100000 by policy/p0"),
        ("cpu: {limit: 200%, period: 10ms}", "cpu.max", "10000 10000 by policy/p0"),
        ("cpu: {period: 50ms}", "cpu.max", "25000 50000 by policy/p0"),
        ("cpu: {limit: max}", "cpu.max", "max 100000 by policy/p0"),
        ("cpu: {burst: 50%}", "cpu.max.burst", "25000 by policy/p0"),
        ("cpu: {burst: 20ms}", "cpu.max.burst", "20000 by policy/p0"),
        ("cpu: {limit: max, burst: 20ms}", "cpu.max.burst", "policy/p0 ineffective"),
    ] {
        assert_eq!(on_v2(container, file), expected, "{container}");
    }
}

#[test]
fn a_share_of_the_request_comes_from_the_pod_spec() {
    let requests = Amounts { cpu: Some(200), memory: Some(40 << 20), ..Amounts::default() };
    let spec = PodSpec {
        containers: vec![Declared { name: "app".into(), requests, ..Declared::default() }],
        ..PodSpec::default()
    };
    let subject = Subject { spec: Some(&spec), ..NodeContext::example_subject() };
    let context = NodeContext::example(
        Node::example_v2(),
        &["container: {cpu: {limit: 150% of request}, memory: {low: 50% of request}}"],
    );
    assert_eq!(desired_of(&subject, &context, "cpu.max"), "30000 100000 by policy/p0");
    assert_eq!(desired_of(&subject, &context, "memory.low"), "20971520 by policy/p0");
}

#[test]
fn an_annotation_needs_a_policy_s_leave_and_lifts_no_limit() {
    let policies = [
        "allowAnnotations: [memory.high, memory.max, memory.swap.max, cpu.max, cpuset.cpus, pids.max]",
        "container: {unified: {pids.max: 99}}",
    ];
    let context = NodeContext::example(Node::example_v2(), &policies);
    for (file, text, expected) in [
        ("memory.high", "50%", "52428800 by annotation"),
        ("memory.max", "64Mi", "67108864 by annotation"),
        ("memory.max", "101Mi", "104857600 by runtime; annotation refused"),
        ("memory.max", "max", "104857600 by runtime; annotation refused"),
        ("memory.max", "lots", "104857600 by runtime; annotation refused"),
        ("memory.swap.max", "1Mi", "annotation refused"),
        ("cpu.max", "50000 1000", "50000 100000 by runtime; annotation refused"),
        ("cpuset.cpus", "0-2", "2 by annotation"),
        ("memory.low", "1Mi", "annotation refused"),
        ("pids.max", "5", "99 by policy/p1"),
    ] {
        let annotations = Annotations::example(&[(&format!("set.cgwarden.io/{file}.app"), text)]);
        let subject = Subject { annotations: &annotations, ..NodeContext::example_subject() };
        assert_eq!(desired_of(&subject, &context, file), expected, "{file}={text}");
    }
}

#[test]
fn policies_of_one_priority_that_disagree_are_rivals() {
    let rival = |specs: &[&str]| {
        let desired = NodeContext::example(Node::example_v2(), specs)
            .example_desired(&NodeContext::example_subject(), &RuntimeValues::default());
        desired[&File::PidsMax.into()].rival.as_ref().map(ToString::to_string)
    };
    let (five, six) =
        ("container: {unified: {pids.max: 5}}", "container: {unified: {pids.max: 6}}");
    assert_eq!(rival(&[five, six]).as_deref(), Some("policy/p0"));
    assert_eq!(rival(&[five, five]), None);
    assert_eq!(rival(&[five, &format!("priority: 1, {six}")]), None);
}

#[test]
fn quota_and_burst_stay_within_what_the_kernel_takes() {
    assert_eq!(on_v2("cpu: {limit: 5m}", "cpu.max"), "1000 100000 by policy/p0");
    assert_eq!(on_v2("cpu: {burst: 1000%}", "cpu.max.burst"), "50000 by policy/p0");
}

#[test]
fn a_cpuset_keeps_to_what_kubelet_gave() {
    assert_eq!(on_v2("cpuset: {cpus: 0-3}", "cpuset.cpus"), "2-3 by policy/p0");
    assert_eq!(on_v2("cpuset: {cpus: 0-1}", "cpuset.cpus"), "2-5 by runtime; policy/p0 refused");
    assert_eq!(on_v2("cpuset: {cpus: 0-1, override: true}", "cpuset.cpus"), "0-1 by policy/p0");
    assert_eq!(
        on_v2("cpuset: {cpus: 0-99, override: true}", "cpuset.cpus"),
        "2-5 by runtime; policy/p0 refused"
    );
}

#[test]
fn the_highest_claim_that_is_not_audited_wins() {
    let specs = [
        "priority: 5, container: {memory: {max: 1Mi}}",
        "container: {memory: {max: 2Mi}}",
        "priority: 9, mode: Audit, container: {memory: {max: 3Mi}}",
    ];
    let context = NodeContext::example(Node::example_v2(), &specs);
    assert_eq!(desired(&context, "memory.max"), "1048576 by policy/p0; policy/p2 audit");
    let audit =
        NodeOptions { mode: Mode { audit: true, ..Mode::default() }, ..NodeOptions::default() };
    let context = NodeContext::example_with(audit.clone(), Node::example_v2(), &specs);
    assert_eq!(desired(&context, "memory.max"), "104857600 by runtime; policy/p2 audit");
    let own = NodeOptions { own_pod: PodUid::new("u").ok(), ..audit };
    let context = NodeContext::example_with(own, Node::example_v2(), &specs);
    assert_eq!(desired(&context, "memory.max"), "104857600 by runtime");
}

#[test]
fn on_v1_swap_is_added_to_the_winning_limit() {
    let context = NodeContext::example(
        Node::example_v1(),
        &["container: {memory: {max: 2Mi, swap: 1Mi, high: 1Mi}}"],
    );
    assert_eq!(desired(&context, "memory.memsw.limit_in_bytes"), "3145728 by policy/p0");
    assert_eq!(desired(&context, "memory.high"), "policy/p0 unsupported");
    assert_eq!(desired(&context, "cpu.cfs_quota_us"), "50000 by runtime");
}

#[test]
fn a_refused_annotation_leaves_the_limit_on_reservations() {
    let context = NodeContext::example(Node::example_v2(), &["container: {hugetlb: {2MB: 64Mi}}"]);
    let annotations = Annotations::example(&[("set.cgwarden.io/hugetlb.2MB.rsvd.max", "1")]);
    let subject = Subject { annotations: &annotations, ..NodeContext::example_subject() };
    assert_eq!(
        desired_of(&subject, &context, "hugetlb.2MB.rsvd.max"),
        "67108864 by policy/p0; annotation refused"
    );
}

#[test]
fn a_policy_s_entries_for_one_disk_all_count() {
    let mut node = Node::example_v2();
    node.disks = ["/var", "/home"].map(|path| (path.into(), Ok("8:0".parse().unwrap()))).into();
    let spec = "container: {io: [{device: /var, rbps: 10, riops: 3}, {device: /home, rbps: 20, wbps: 50}], unified: {io.max: '8:0 wiops=7'}}";
    assert_eq!(
        desired(&NodeContext::example(node, &[spec]), "io.max 8:0"),
        "8:0 rbps=10 wbps=50 riops=3 wiops=7 by policy/p0"
    );
}

/// No guest kernel is built with `io.prio.class`.
#[test]
fn an_io_priority_needs_a_scheduler_that_has_priorities() {
    let note = |io_priority_disks| {
        let node = Node { io_priority_disks, ..Node::example_v2() };
        let context = NodeContext::example(node, &["container: {unified: {io.prio.class: idle}}"]);
        let desired =
            context.example_desired(&NodeContext::example_subject(), &RuntimeValues::default());
        desired[&File::IoPrioClass.into()].winner.clone().unwrap().note
    };
    assert!(note(Vec::new()).unwrap().contains("mq-deadline or BFQ"));
    assert_eq!(note(vec!["8:0".parse().unwrap()]), None);
}
