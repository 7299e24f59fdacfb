//! Hooks and probes are answered whatever the disk, the log, a client or a policy file does.
//!
//! Each fault lasts until the scenario has had its answers, so none of them measures a time.

use std::{
    fs,
    io::Write,
    net::TcpStream,
    os::unix::net::{UnixListener, UnixStream},
};

use nix::sys::signal::SIGKILL;

use crate::harness::{
    Agent, BlockedLog, Container, Cri, Driver, Flood, Hook, MI, Pod, Resources, Runtime, StateDisk,
    Tunable, counter, files, http, until, until_eq, usual, with_memory,
};

super::scenarios! {
    a_frozen_disk_holds_up_nothing_and_no_edit_compounds,
    a_locked_database_holds_up_nothing_and_no_edit_compounds,
    a_reply_that_is_not_stored_still_spares_the_workload,
    scrapers_starve_neither_hooks_nor_probes needs Solitude,
    idle_clients_are_bounded_and_counted,
    a_log_that_nobody_reads_stops_nothing,
    a_stray_file_has_few_errors_and_hooks_go_on_through_a_large_reload needs Solitude,
    pausing_one_container_reads_no_other,
    reclaims_share_a_few_threads needs V2,
    one_containers_cri_error_does_not_end_the_round,
    a_dead_nri_socket_does_not_keep_the_agent_unready,
    a_watch_that_failed_is_tried_again needs Solitude,
}

fn halving_agent() -> Agent {
    let mut agent = Agent::prepare("");
    agent.has_real_deadline = true;
    agent.write_policy("p", "container: {cpu: {limit: 50%}}");
    agent
}

/// Starts a container while nothing can be stored, and kills the agent before `mend` ends the fault.
fn check_start_without_the_store(agent: &Agent, cri: &Cri, mend: impl FnOnce()) {
    let mut app = agent.pod("web").run("app", usual());
    cri.store(&app);
    assert_eq!(app.resources(), &usual(), "an edit that is not stored stays out of the reply");
    assert_eq!(app.read(files().quota), "25000");
    assert_eq!(agent.containers().len(), 1);
    assert_eq!(agent.http("/healthz").unwrap().0, 200);
    assert!(agent.metric("bound_reached_total bound=\"store-timeout\"") > 0);
    until("a warning", || agent.log().contains("the database does not answer in time"));
    assert!(agent.refused("pause shop/web --ttl 1s").contains("not stored"));

    agent.signal(SIGKILL);
    mend();
    agent.kill();
    agent.launch(None);
    agent.expect_metric("containers", 1);
    app.update(&Resources { cpuset_cpus: "0".into(), ..Resources::default() });
    agent.set_policy("p", Some("container: {cpu: {limit: 40%}}"));
    app.expect(files().quota, 20_000);
    agent.kill();
}

fn a_frozen_disk_holds_up_nothing_and_no_edit_compounds() {
    let agent = halving_agent();
    let (disk, cri) = (StateDisk::mount(&agent), Cri::serve(&agent));
    agent.launch(None);
    disk.freeze();
    check_start_without_the_store(&agent, &cri, || disk.thaw());
}

fn a_locked_database_holds_up_nothing_and_no_edit_compounds() {
    let agent = halving_agent();
    let cri = Cri::serve(&agent);
    agent.launch(None);
    let database = agent.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    check_start_without_the_store(&agent, &cri, || drop(database));
}

fn a_reply_that_is_not_stored_still_spares_the_workload() {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {memory: {max: 50%}}");
    let disk = StateDisk::mount(&agent);
    agent.launch(None);
    let pod = agent.pod("web");
    pod.cgroup.write("cpuset.cpus", 0);
    let mut app = pod.run("app", usual());
    agent.set_policy("p", Some("container: {memory: {max: 90%}}"));
    until("the higher limit", || app.read(files().memory) != (32 * MI).to_string());
    app.order("take 40").unwrap();
    agent.kill();
    disk.set_read_only(true);
    agent.launch(None);

    // The proxy still has the reply of 32Mi, and the runtime would write that again.
    app.update(&Resources { cpu_quota: 60_000, ..Resources::default() });
    assert_eq!(
        (app.resources().memory_limit_in_bytes, app.order("ping")),
        (64 * MI, Some("ok".into()))
    );
    // On v1 the runtime could not write this cpuset under the pod's.
    pod.run("pinned", Resources { cpuset_cpus: "0-1".into(), ..usual() });
    agent.kill();
}

/// Starts containers that have no process, and waits until the agent has verified them all.
fn crowd<'a>(pod: &Pod<'a>, count: usize) -> Vec<Container<'a>> {
    let start = |number| {
        let mut app = pod.container(&format!("app-{number}"), usual(), Runtime::default());
        app.make();
        app.hook(Hook::PostStart);
        app
    };
    let all = (0..count).map(start).collect();
    until("all to be enforced", || {
        pod.agent.containers().iter().all(|one| one.state == "enforced")
    });
    all
}

fn scrapers_starve_neither_hooks_nor_probes() {
    let agent = Agent::with_policy("container: {cpu: {limit: 50%}}");
    let (pod, address) = (agent.pod("web"), agent.address());
    let _crowd = crowd(&pod, 20);
    let check = || {
        assert_eq!(pod.run("late", usual()).resources().cpu_quota, 25_000);
        assert_eq!(["/healthz", "/readyz"].map(|path| agent.http(path).unwrap().0), [200; 2]);
    };
    let scrapers = Flood::start(60, move || drop(http(&address, "GET /metrics", "text/plain", "")));
    check();
    drop(scrapers);

    let connect = |request: &str| {
        let mut stream = TcpStream::connect(agent.address()).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    };
    let requests = ["GET /metrics HTTP/1.1\r\n\r\n", "", "GET /metr"];
    let _never_read: Vec<_> =
        requests.into_iter().flat_map(|one| [one; 140]).map(connect).collect();
    check();
    until("a scrape", || agent.http("/metrics").unwrap().0 == 200);
    assert!(agent.metric("bound_reached_total bound=\"http-connections\"") > 0);
}

fn idle_clients_are_bounded_and_counted() {
    let agent = Agent::start("");
    for (socket, bound) in [("admin.sock", "admin-connections"), ("hooks.sock", "hook-connections")]
    {
        let connect = |_| UnixStream::connect(agent.folder.join(socket)).unwrap();
        let _idle: Vec<_> = (0..260).map(connect).collect();
        until(bound, || agent.metric(&format!("bound_reached_total bound=\"{bound}\"")) > 0);
        assert_eq!(agent.pod("web").run("app", usual()).read(files().quota), "50000");
    }
    until("room for a command", || agent.cli("get").status.success());
}

fn a_log_that_nobody_reads_stops_nothing() {
    let (agent, log) = (Agent::prepare(""), BlockedLog::new());
    agent.launch_with_log(None, log.stderr());
    let pod = agent.pod("web");
    let mut app = pod.run("app", with_memory(16));
    until("a dropped line", || {
        // Each of these names gets a warning, whose line also has the container's long name.
        let unified = (0..250).map(|number| (format!("k{number}"), "1".into())).collect();
        let resources = Resources { unified, ..Resources::default() };
        pod.container(&"\u{1f600}".repeat(250), resources, Runtime::default()).hook(Hook::PreStart);
        let size = fs::metadata(agent.folder.join("state/state.db-wal")).unwrap().len();
        assert!(size <= 4 << 20, "the write-ahead log has {size} bytes");
        agent.metric("log_lines_dropped_total") > 0
    });
    app.order("hog 32").unwrap();
    agent.expect_events("oom", 1);
    agent.expect_metric("oom_kills_total", 1);

    agent.kill();
    agent.launch_with_log(None, log.stderr());
    assert_eq!(agent.expect_events("oom", 1)[0]["victims"][0]["comm"], "hog");
    agent.terminate();
}

fn a_stray_file_has_few_errors_and_hooks_go_on_through_a_large_reload() {
    let agent = Agent::start("");
    let pod = agent.pod("web");
    let mut all = crowd(&pod, 10);
    let strings: Vec<_> = (0..10_000).map(|number| format!("text {number}")).collect();
    fs::write(agent.folder.join("policies/stray.json"), serde_json::json!(strings).to_string())
        .unwrap();
    until("its errors", || agent.metric("policy_errors") > 0);
    let warnings = agent.events("warning");
    let of_file = warnings.iter().filter(|event| event.to_string().contains("stray.json")).count();
    // The other one says that the scenario has no CRI.
    assert!(agent.metric("policy_errors") <= 21 && of_file <= 21 && warnings.len() <= of_file + 1);

    let policy =
        |number| Agent::policy_text(&format!("p{number}"), "container: {unified: {pids.max: 77}}");
    fs::write(agent.policy_path("many"), (0..2000).map(policy).collect::<Vec<_>>().join("---\n"))
        .unwrap();
    until("the reload", || {
        all[0].hook(Hook::PostStart);
        all[9].read("pids.max") == "77"
    });
    agent.expect_metric("policies", 2000);
    agent.assert_no_series("hook_requests_total result=\"invalid\"");
}

fn pausing_one_container_reads_no_other() {
    let agent = Agent::start("");
    let all: Vec<_> =
        (0..10).flat_map(|number| crowd(&agent.pod(&format!("web-{number}")), 6)).collect();
    let reads = || counter(agent.pid(), "io", "syscr:");
    let before = reads();
    agent.done("pause shop/web-3/app-3");
    agent.done("resume shop/web-3/app-3");
    all[21].wait_for_window();
    // A reconcile reads five files or more.
    assert!(reads() - before < 5 * all.len() as u64, "{} reads", reads() - before);
}

fn reclaims_share_a_few_threads() {
    let agent = Agent::start("");
    let start = |_| {
        let mut app = agent.pod("web").run("app", usual());
        app.read_file(16).unwrap();
        app
    };
    let all: Vec<_> = (0..12).map(start).collect();
    agent.write_policy("p", "container: {memory: {high: 4Mi}}");
    until("every limit", || {
        let threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap();
        let names =
            threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("comm")).ok());
        // Three workers, four that reclaim, and one that is exiting.
        let workers = names.filter(|name| name == "cgwarden-work\n").count();
        assert!(workers <= 8, "{workers} workers");
        all.iter().all(|app| app.read("memory.high") == (4 * MI).to_string())
    });
}

fn one_containers_cri_error_does_not_end_the_round() {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {unified: {pids.max: 99}}");
    let (cri, pod) = (Cri::serve(&agent), agent.unannounced_pod("web", Driver::Cgroupfs));
    let mut all = [(); 3].map(|()| pod.container("app", usual(), Runtime::default()));
    all.sort_by_key(|app| app.id.clone());
    all[0].request.container_meta.as_mut().unwrap().name = Cri::BROKEN.into();
    for app in &all {
        app.make();
        cri.store(app);
    }
    agent.launch(None);
    all[1..].iter().for_each(|app| app.expect("pids.max", 99));
    agent.expect_event("warning", "the shim is gone");

    all[0].request.container_meta.as_mut().unwrap().name = "mended".into();
    cri.store(&all[0]);
    all[0].expect("pids.max", 99);
}

fn a_dead_nri_socket_does_not_keep_the_agent_unready() {
    let agent = Agent::prepare("");
    drop(UnixListener::bind(agent.folder.join("nri.sock")).unwrap());
    agent.launch(None);
    until_eq("the readiness", &200, || agent.http("/readyz").unwrap().0);
    agent.expect_event("warning", "ready without NRI");
    assert_eq!(agent.metric("connected peer=\"nri\""), 0);
}

fn a_watch_that_failed_is_tried_again() {
    let agent = Agent::start("--observer inotify");
    let no_watches = Tunable::set("/proc/sys/fs/inotify/max_user_watches", "0");
    let app = agent.pod("web").run("app", usual());
    drop(no_watches);
    agent.expect_event("warning", "cannot watch");
    app.assert_drift_count(0);
    app.assert_drift_count(1);
}
