//! Checks that each setting takes effect, as a process and as cgroups-rs see it.
//!
//! In these scenarios the agent writes the settings, and the stand-in runtime does not.

use std::fs;

use cgroups_rs::fs::{MaxValue, memory::SetMemory};
use cgwarden_proto::hooks::HugepageLimit;

use crate::harness::{
    Agent, Cgroup, Container, Driver, Hook, MI, Resources, Runtime, TypedCgroup, TypedLimits,
    device_number, files, is_v2, until, until_eq, usual,
};

super::scenarios! {
    a_quota_throttles_and_a_cpuset_pins,
    a_memory_limit_is_there_before_the_first_instruction,
    swap_is_capped,
    a_huge_page_past_the_limit_is_refused,
    a_kernel_without_huge_page_reservations_is_no_error,
    io_is_limited_on_the_whole_disk_behind_a_path,
    each_line_of_a_unified_value_is_written_on_its_own needs V2,
    cgroups_rs_reads_what_the_agent_enforced,
    what_cgroups_rs_writes_is_repaired,
    cgroups_rs_agrees_on_memory_protection_and_throttling needs V2,
}

fn adopted(agent: &Agent, resources: Resources) -> Container<'_> {
    let mut app = agent.pod("web").container("app", resources, Runtime::default());
    Cgroup::make(&app.cgroup.0);
    app.spawn();
    app.hook(Hook::PostStart);
    app.wait_for_window();
    app
}

fn a_quota_throttles_and_a_cpuset_pins() {
    let agent = Agent::start("");
    let cpu = Resources {
        cpu_quota: 5000,
        cpu_period: 50_000,
        cpu_shares: 2000,
        cpuset_cpus: "1".into(),
        cpuset_mems: "0".into(),
        ..usual()
    };
    let mut app = adopted(&agent, cpu);
    assert_eq!(app.read(files().quota), if is_v2() { "5000 50000" } else { "5000" });
    assert_eq!(app.read(files().weight), if is_v2() { "77" } else { "2000" });
    assert_eq!(app.read("cpuset.mems"), "0");

    app.order("spin").unwrap();
    until("throttling", || app.stat("cpu.stat", "nr_throttled") > 3);
    let status =
        fs::read_to_string(format!("/proc/{}/status", app.workload.as_ref().unwrap().pid()))
            .unwrap();
    assert!(status.contains("Cpus_allowed_list:\t1\n"), "{status}");
}

fn a_memory_limit_is_there_before_the_first_instruction() {
    let agent = Agent::with_policy("container: {memory: {max: 32Mi, swap: 0}, oomScoreAdj: 500}");
    let mut app = agent.pod("web").container("app", Resources::default(), Runtime::default());
    app.hook(Hook::PreCreate);
    assert_eq!(
        (app.resources().memory_limit_in_bytes, app.resources().oom_score_adj),
        (32 * MI, 500)
    );
    app.hook(Hook::PreStart);
    agent.while_frozen(|| {
        app.make();
        app.spawn();
        assert_eq!(app.order("take 8").unwrap(), "ok");
        assert_eq!(app.order("take 64"), None);
    });

    let mut plain = adopted(&agent, usual());
    assert_eq!(plain.order("take 48"), None);
}

fn swap_is_capped() {
    let agent = Agent::start("");
    let mut app = adopted(
        &agent,
        Resources {
            memory_limit_in_bytes: 16 * MI,
            memory_swap_limit_in_bytes: 40 * MI,
            ..Resources::default()
        },
    );
    assert_eq!(app.read(files().swap), (if is_v2() { 24 * MI } else { 40 * MI }).to_string());

    assert_eq!(app.order("take 22").unwrap(), "ok");
    let swapped = if is_v2() {
        app.read("memory.swap.current").parse().unwrap()
    } else {
        app.stat("memory.stat", "swap")
    };
    assert!((5 * MI..=24 * MI).contains(&swapped), "{swapped}");
    assert_eq!(app.order("take 22"), None);
}

fn a_huge_page_past_the_limit_is_refused() {
    let agent = Agent::start("");
    let hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 5 << 20 }];
    let mut app = adopted(&agent, Resources { hugepage_limits, ..usual() });
    assert_eq!([files().huge, files().huge_reserved].map(|file| app.read(file)), ["4194304"; 2]);

    assert_eq!(app.order("map-huge 2").unwrap(), "ok");
    assert_eq!(app.order("map-huge 1").unwrap(), "refused");
    // The kernel's rounding is no drift, even when the value is written again.
    app.overwrite(files().huge, 5 * MI);
    app.assert_drift_count(0);
}

/// Every guest kernel has the `rsvd` files, so a plain folder stands in for one that does not.
fn a_kernel_without_huge_page_reservations_is_no_error() {
    let agent = Agent::prepare("--observer inotify --cgroup-root /tmp/old-kernel");
    let hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 5 << 20 }];
    let mut app = agent.unannounced_pod("web", Driver::Cgroupfs).container(
        "app",
        Resources { hugepage_limits, ..Resources::default() },
        Runtime::default(),
    );
    let directory = format!("/tmp/old-kernel{}", app.cgroup.0);
    fs::create_dir_all(&directory).unwrap();
    fs::write("/tmp/old-kernel/cgroup.controllers", "hugetlb").unwrap();
    fs::write(format!("{directory}/hugetlb.2MB.max"), "max").unwrap();
    agent.launch(None);
    app.hook(Hook::PostStart);
    app.wait_for_window();

    assert_eq!(fs::read_to_string(format!("{directory}/hugetlb.2MB.max")).unwrap(), "5242880\n");
    assert_eq!(
        (fs::read_dir(&directory).unwrap().count(), agent.containers()[0].state.as_str()),
        (1, "enforced")
    );
}

fn each_line_of_a_unified_value_is_written_on_its_own() {
    let agent = Agent::start("");
    let (first, second) = (device_number("nvme0n1"), device_number("nvme1n1"));
    let mut resources = usual();
    resources
        .unified
        .insert("io.max".into(), format!("{second} wiops=500\n\n{first} rbps=2097152\n"));
    let app = adopted(&agent, resources);
    let shown = app.read("io.max");
    assert!(
        shown.contains(&format!("{first} rbps=2097152 wbps=max riops=max wiops=max")),
        "{shown}"
    );
    assert!(shown.contains(&format!("{second} rbps=max wbps=max riops=max wiops=500")), "{shown}");
    app.overwrite("io.max", format!("{first} rbps=2097152"));
    app.assert_drift_count(0);
}

fn io_is_limited_on_the_whole_disk_behind_a_path() {
    let (first, second) = (device_number("nvme0n1"), device_number("nvme1n1"));
    let agent = Agent::with_policy(
        "container: {io: [{device: /data, riops: 20}, {device: /dev/nvme0n1, wbps: 10Mi}, {device: /tmp, rbps: 1Mi}]}",
    );
    let mut app = adopted(&agent, usual());
    let (file, limited, lifted) = if is_v2() {
        assert!(
            app.read("io.max")
                .contains(&format!("{first} rbps=max wbps=10485760 riops=max wiops=max"))
        );
        (
            "io.max",
            format!("{second} rbps=max wbps=max riops=20 wiops=max"),
            format!("{second} riops=max"),
        )
    } else {
        assert_eq!(app.read("blkio.throttle.write_bps_device"), format!("{first} 10485760"));
        ("blkio.throttle.read_iops_device", format!("{second} 20"), format!("{second} 0"))
    };
    agent.expect_event("unenforced", "is not on a block device");

    app.overwrite(file, lifted);
    assert_eq!(agent.expect_events("drift", 1)[0]["wanted"], limited);
    assert!(app.read(file).contains(&limited));
    // Only a lower bound: no slow machine can fail it.
    let started = std::time::Instant::now();
    app.order("dd if=/dev/nvme1n1p1 of=/dev/null bs=4096 count=60 iflag=direct").unwrap();
    assert!(started.elapsed().as_secs() >= 2);

    agent.set_policy(
        "p",
        Some(&format!(
            "container: {{io: [{{device: '{}', riops: 30}}]}}",
            device_number("nvme1n1p1")
        )),
    );
    app.expect(file, limited.replace("=20", "=30").replace(" 20", " 30"));
}

/// Returns a request with a value for every setting in [`TypedLimits`], and the limits that follow.
fn every_typed_setting() -> (Resources, TypedLimits) {
    let request = Resources {
        cpu_quota: 30_000,
        cpu_period: 50_000,
        cpu_shares: 2000,
        cpuset_cpus: "1".into(),
        cpuset_mems: "0".into(),
        memory_limit_in_bytes: 48 * MI,
        memory_swap_limit_in_bytes: 80 * MI,
        hugepage_limits: vec![HugepageLimit { page_size: "2MB".into(), limit: 4 << 20 }],
        ..Resources::default()
    };
    let limits = TypedLimits {
        quota: 30_000,
        period: 50_000,
        weight: if is_v2() { 77 } else { 2000 },
        cpus: vec![(1, 1)],
        mems: vec![(0, 0)],
        memory: 48 * MI,
        swap: if is_v2() { 32 * MI } else { 80 * MI },
        huge: 4 << 20,
    };
    (request, limits)
}

fn cgroups_rs_reads_what_the_agent_enforced() {
    let agent = Agent::start("");
    let (request, limits) = every_typed_setting();
    let app = adopted(&agent, request);
    let typed = TypedCgroup::load(&app);
    assert_eq!(typed.limits(), limits);

    agent.set_policy(
        "p",
        Some("container: {cpu: {limit: 50%}, cpuset: {cpus: 0-1, override: true}, memory: {max: 40Mi, swap: 8Mi}, hugetlb: {2MB: 6Mi}, unified: {pids.max: 64}}"),
    );
    let claimed = TypedLimits {
        quota: 15_000,
        cpus: vec![(0, 1)],
        memory: 40 * MI,
        swap: if is_v2() { 8 * MI } else { 48 * MI },
        huge: 6 << 20,
        ..limits.clone()
    };
    until_eq("the policy's limits", &claimed, || typed.limits());
    until_eq("the policy's pids.max", &MaxValue::Value(64), || typed.pids().get_pid_max().unwrap());

    agent.set_policy("p", None);
    until_eq("the runtime's limits", &limits, || typed.limits());
}

fn what_cgroups_rs_writes_is_repaired() {
    let agent = Agent::start("");
    let (request, limits) = every_typed_setting();
    let app = adopted(&agent, request);
    let typed = TypedCgroup::load(&app);
    let period_file = if is_v2() { "cpu.max" } else { "cpu.cfs_period_us" };
    // Each row has the file that a setter changes, and the limits that it leaves until the repair.
    let before = || limits.clone();
    let writes: [(&str, &dyn Fn() -> _, TypedLimits); 7] = [
        (
            files().quota,
            &|| typed.cpu().set_cfs_quota_and_period(Some(-1), None),
            TypedLimits { quota: -1, ..before() },
        ),
        (
            period_file,
            &|| typed.cpu().set_cfs_quota_and_period(None, Some(80_000)),
            TypedLimits { period: 80_000, ..before() },
        ),
        (files().weight, &|| typed.cpu().set_shares(500), TypedLimits { weight: 500, ..before() }),
        (
            "cpuset.cpus",
            &|| typed.cpuset().set_cpus("0-1"),
            TypedLimits { cpus: vec![(0, 1)], ..before() },
        ),
        (
            files().memory,
            &|| typed.memory().set_limit(64 * MI),
            TypedLimits { memory: 64 * MI, ..before() },
        ),
        (
            files().swap,
            &|| typed.memory().set_memswap_limit(96 * MI),
            TypedLimits { swap: 96 * MI, ..before() },
        ),
        (
            files().huge,
            &|| typed.hugetlb().set_limit_in_bytes("2MB", 8 << 20),
            TypedLimits { huge: 8 << 20, ..before() },
        ),
    ];
    for (count, (file, write, drifted)) in (1..).zip(writes) {
        agent.while_frozen(|| {
            write().unwrap();
            assert_eq!(typed.limits(), drifted);
        });
        let event = agent.expect_events("drift", count).pop().unwrap();
        assert!(event["file"] == file && event["action"] == "repaired", "{file}: {event}");
        assert_eq!(event["writer"]["pid"], std::process::id());
        assert_eq!(typed.limits(), limits);
    }
}

fn cgroups_rs_agrees_on_memory_protection_and_throttling() {
    let in_mebibytes = |amounts: [i64; 4]| {
        let [min, low, high, max] = amounts.map(|amount| Some(MaxValue::Value(amount * MI)));
        SetMemory { low, high, min, max }
    };
    let agent = Agent::with_policy("container: {memory: {min: 8Mi, low: 16Mi, high: 48Mi}}");
    let app = adopted(&agent, usual());
    let typed = TypedCgroup::load(&app);
    let wanted = in_mebibytes([8, 16, 48, 64]);
    assert_eq!(typed.memory().get_mem().unwrap(), wanted);

    typed.memory().set_mem(in_mebibytes([4, 12, 80, 96])).unwrap();
    agent.expect_events("drift", 4);
    assert_eq!(typed.memory().get_mem().unwrap(), wanted);
}
