//! `enforced` means that a setting has its effect, and a state follows the node without a resync.

use std::{fs, os::unix::fs::symlink};

use cgwarden_proto::hooks::HugepageLimit;

use crate::{
    harness::{
        Agent, Cgroup, Driver, MI, NriSocket, Resources, Runtime, device_number, files, is_v2, nri,
        until, usual,
    },
    init::shell,
};

super::scenarios! {
    an_io_weight_needs_the_disks_cost_model needs V2AndSolitude,
    a_pods_io_limit_has_no_effect_on_v1 needs V1,
    an_old_nri_takes_no_oom_score,
    protection_follows_the_ancestors needs V2,
    a_cap_above_the_pod_comes_and_goes,
    a_controller_comes_and_goes needs V2AndSolitude,
    a_cpu_comes_and_goes needs V2AndSolitude,
    swap_comes_and_goes needs V2AndSolitude,
    a_link_stands_for_the_disk_that_it_leads_to,
    a_weight_that_is_changed_through_nice_is_repaired needs V2,
    audit_mode_leaves_out_what_would_change_nothing,
    audit_mode_says_what_enforcing_would_do_to_swap,
    names_are_whole_and_only_their_control_characters_are_escaped,
    an_empty_list_selects_nothing,
}

#[track_caller]
fn expect_ineffective(agent: &Agent, target: &str, file: &str, advice: &str) {
    let reason = agent.expect_state(target, file, "ineffective").reason.unwrap();
    assert!(reason.contains(advice), "{reason}");
}

fn an_io_weight_needs_the_disks_cost_model() {
    let agent = Agent::with_policy("container: {unified: {io.weight: 500}}");
    let app = agent.limited_pod("web", &usual()).run("app", usual());
    let enable = |on: u8| {
        Cgroup(String::new())
            .write("io.cost.qos", format!("{} enable={on}", device_number("nvme1n1")))
    };
    expect_ineffective(&agent, &app.id, "io.weight", "io.cost.qos");
    enable(1);
    agent.expect_state(&app.id, "io.weight", "enforced");
    enable(0);
    agent.expect_state(&app.id, "io.weight", "ineffective");
}

fn a_pods_io_limit_has_no_effect_on_v1() {
    let agent = Agent::with_policy("pod: {io: [{device: /data, riops: 2}]}");
    let pod = agent.limited_pod("web", &usual());
    let mut app = pod.run("app", usual());
    expect_ineffective(&agent, "shop/web", "blkio.throttle.read_iops_device", "under container");
    // At two reads a second, the workload would count as stalled.
    app.order("dd if=/dev/nvme1n1p1 of=/dev/null bs=4096 count=400 iflag=direct").unwrap();
}

fn an_old_nri_takes_no_oom_score() {
    let agent = Agent::with_policy("container: {oomScoreAdj: 5}");
    let mut nri = NriSocket::open(&agent).connect(nri::BEFORE_0_7, &[]);
    let pod = agent.unannounced_pod("web", Driver::Systemd);
    let mut app = pod.container("app", usual(), Runtime::default());
    assert_eq!(nri.start(&mut app).linux, None);
    expect_ineffective(&agent, &app.id, "oom_score_adj", "older than 0.7");
}

fn protection_follows_the_ancestors() {
    let agent = Agent::with_policy("container: {memory: {low: 16Mi}}");
    let pod = agent.limited_pod("web", &usual());
    let app = pod.run("app", usual());
    pod.cgroup.expect("memory.low", 16 * MI);
    let ancestors: Vec<_> = std::iter::successors(Some(pod.cgroup.parent()), |one| {
        Some(one.parent()).filter(|up| !up.0.is_empty())
    })
    .collect();
    for ancestor in &ancestors {
        until("the nearest ancestor without protection", || {
            let setting = agent.expect_state(&app.id, "memory.low", "ineffective");
            setting.reason().contains(&format!("{} has 0", ancestor.0))
        });
        ancestor.write("memory.low", 16 * MI);
    }
    agent.expect_state(&app.id, "memory.low", "enforced");
    ancestors[1].write("memory.low", 0);
    agent.expect_state(&app.id, "memory.low", "ineffective");
}

fn a_cap_above_the_pod_comes_and_goes() {
    for observer in ["ebpf", "inotify"] {
        let agent = Agent::start(&format!("--observer {observer}"));
        let pod = agent.limited_pod("web", &usual());
        let (app, tier) = (pod.run("app", usual()), pod.cgroup.parent());
        tier.write(files().memory, 32 * MI);
        expect_ineffective(&agent, &app.id, files().memory, &tier.0);
        tier.write(files().memory, files().max);
        agent.expect_state(&app.id, files().memory, "enforced");
    }
}

/// These writes sleep in the kernel, which skips their fexit program if another agent attaches its own meanwhile.
fn a_controller_comes_and_goes() {
    let agent =
        Agent::with_policy("container: {unified: {pids.max: 64}}, pod: {unified: {pids.max: 99}}");
    let pod = agent.limited_pod("web", &usual());
    let app = pod.run("app", usual());
    let (tier, file) = (pod.cgroup.parent(), "cgroup.subtree_control");
    pod.cgroup.write(file, "-pids");
    tier.write(file, "-pids");
    for target in [app.id.as_str(), "shop/web"] {
        agent.expect_state(target, "pids.max", "unsupported");
    }
    tier.write(file, "+pids");
    pod.cgroup.expect("pids.max", 99);
    pod.cgroup.write(file, "+pids");
    app.expect("pids.max", 64);
}

fn a_cpu_comes_and_goes() {
    let agent = Agent::with_policy("container: {cpuset: {cpus: 1}}");
    let app = agent.limited_pod("web", &usual()).run("app", usual());
    fs::write("/sys/devices/system/cpu/cpu1/online", "0").unwrap();
    agent.expect_state(&app.id, "cpuset.cpus", "refused");
    fs::write("/sys/devices/system/cpu/cpu1/online", "1").unwrap();
    agent.expect_state(&app.id, "cpuset.cpus", "enforced");
    app.expect("cpuset.cpus.effective", 1);
}

fn swap_comes_and_goes() {
    let agent = Agent::with_policy("container: {memory: {swap: 8Mi}}");
    let app = agent.limited_pod("web", &usual()).run("app", usual());
    shell("swapoff /dev/nvme0n1");
    expect_ineffective(&agent, &app.id, "memory.swap.max", "no swap");
    shell("swapon /dev/nvme0n1");
    agent.expect_state(&app.id, "memory.swap.max", "enforced");
}

fn a_link_stands_for_the_disk_that_it_leads_to() {
    let agent = Agent::prepare("");
    let (link, mounted) = (format!("/data/link-{}", agent.number), agent.folder.join("mounted"));
    fs::create_dir(&mounted).unwrap();
    symlink(&mounted, &link).unwrap();
    symlink("/dev/nvme0n1", format!("{link}-device")).unwrap();
    let io = format!("[{{device: {link}, riops: 500}}, {{device: {link}-device, riops: 700}}]");
    agent.write_policy("p", &format!("container: {{io: {io}}}"));
    agent.launch(None);
    let app = agent.pod("web").run("app", usual());
    let file = if is_v2() { "io.max" } else { "blkio.throttle.read_iops_device" };
    let limited = || -> Vec<String> {
        let mut disks: Vec<_> =
            app.read(file).lines().map(|line| line.split(' ').next().unwrap().into()).collect();
        disks.sort();
        disks
    };
    assert_eq!(limited(), [device_number("nvme0n1")]);
    agent.expect_event("unenforced", "is not on a block device");

    shell(&format!("mount --bind /data {}", mounted.display()));
    until("both disks", || limited().len() == 2);
    nix::mount::umount(&mounted).unwrap();
    until("one disk", || limited() == [device_number("nvme0n1")]);
}

fn a_weight_that_is_changed_through_nice_is_repaired() {
    for observer in ["ebpf", "inotify"] {
        let agent = Agent::start(&format!("--observer {observer}"));
        let app = agent.pod("web").run("app", usual());
        app.overwrite("cpu.weight.nice", 10);
        assert_eq!(agent.expect_events("drift", 1)[0]["file"], "cpu.weight");
        assert_eq!(app.read("cpu.weight"), "20");
    }
}

/// Kubelet asks for no huge pages. It gives the pod that limit, and containerd ignores the container's.
fn audit_mode_leaves_out_what_would_change_nothing() {
    let agent = Agent::start("--mode audit");
    let pod = agent.limited_pod("web", &usual());
    for file in [files().huge, files().huge_reserved] {
        pod.cgroup.write(file, 0);
    }
    let hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 0 }];
    let app = pod.run("app", Resources { hugepage_limits, ..usual() });
    assert!(agent.expect_state(&app.id, files().huge, "audit").redundant);
    assert!(!agent.done("explain shop/web/app").contains("hugetlb"));
    assert_eq!((agent.metric("settings_unenforced"), agent.events("audit").len()), (0, 0));

    pod.cgroup.write(files().huge, 4 * MI);
    assert_eq!(agent.expect_events("audit", 1)[0]["file"], files().huge);
    assert!(agent.done("explain shop/web/app").contains(files().huge));
}

fn audit_mode_says_what_enforcing_would_do_to_swap() {
    let mut agent = Agent::prepare("--mode audit");
    agent.write_policy("p", "container: {memory: {max: 48Mi, swap: 8Mi}}");
    agent.launch(None);
    let app = agent.limited_pod("web", &usual()).run("app", usual());
    let wanted = agent.expect_state(&app.id, files().swap, "audit").wanted.unwrap();
    let explained = agent.done("explain shop/web/app");
    assert!(!explained.contains("nothing that can be met"), "{explained}");
    let cgroup = app.cgroup;

    agent.terminate();
    agent.flags.clear();
    agent.launch(None);
    assert_eq!(cgroup.read(files().swap), wanted);
}

fn names_are_whole_and_only_their_control_characters_are_escaped() {
    let agent = Agent::start("");
    let _app = agent.pod("wé\u{202e}b\"\u{1b}").run("app", usual());
    let (metrics, table) = (agent.http("/metrics").unwrap().1, agent.done("get"));
    assert!(metrics.contains(r#"pod="wé\\u{202e}b\"\\u{1b}""#), "{metrics}");
    assert!(table.contains(r#"wé\u{202e}b"\u{1b}"#), "{table}");
}

fn an_empty_list_selects_nothing() {
    let agent = Agent::start("");
    for field in ["namespaces", "containers", "qosClasses", "runtimeHandlers"] {
        let spec = format!("selector: {{{field}: []}}, container: {{unified: {{pids.max: 64}}}}");
        agent.set_policy(&field.to_lowercase(), Some(&spec));
    }
    let app = agent.pod("web").run("app", usual());
    assert_eq!(app.read("pids.max"), "max");
    agent.set_policy("all", Some("selector: {}, container: {unified: {pids.max: 65}}"));
    app.expect("pids.max", 65);
}
