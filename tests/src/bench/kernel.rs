//! Everything that is measured on real cgroups.

use std::{fs, io::Write, path::Path, thread, time::Duration};

use cgwarden_proto::nri::SynchronizeRequest;

use super::{
    baselines::Helper,
    chart, denial, fairness, floods,
    launch::{launch, restart},
    probe::{Rival, Tail, cpu_time, now, settle, since, wake_ups},
    site::{FILES, Site, write_policies},
    table::{self, compare, distribution, percentile, row},
};
use crate::harness::{Agent, Cgroup, NriSocket, counter, freeze, is_v2, nri};

const CONTAINERS: usize = 250;
const MANY: usize = 10_000;
/// The default level but for the line that says that a container was collected.
const FLAGS: &str = "--dbus-socket off --log-level info,cgwarden::report=debug";
/// A sample starts once the subject has been idle for this long.
const QUIET: Duration = Duration::from_millis(10);

pub fn run() {
    assert!(is_v2(), "the benchmark needs cgroup v2");
    table::start("On real cgroups");
    let [agent, large, others @ ..] = [(); 5].map(|()| Agent::prepare(FLAGS));
    let [floor, slow, fast] = others.each_ref().map(|other| Site::new(other, CONTAINERS));
    write_policies(&agent);
    launch(&agent);
    let site = Site::new(&agent, CONTAINERS);
    let bare = start_and_cost(&site, &floor);
    let slow_poller = Helper::start(&["poller", &slow.list(), "5000"], &log(&slow));
    idle(&site, &slow_poller);

    let fast_poller = Helper::start(&["poller", &fast.list(), "100"], &log(&fast));
    let pollers = [(&slow, slow_poller, 5000), (&fast, fast_poller, 100)];
    for (_, poller, _) in &pollers {
        poller.pause();
    }
    let mut rivals = [(); 4].map(|()| Rival::new());
    for _ in 0..3 {
        let [ours, theirs, polled @ ..] = &mut rivals;
        interleave(200, [(&site, agent.pid(), ours), (&floor, bare.0.id(), theirs)]);
        for ((site, poller, period), rival) in pollers.iter().zip(polled) {
            poller.resume();
            // Twenty writes, spread evenly over a period of 5 s or over eleven of 100 ms.
            for _ in 0..20 {
                let (started, gap) = (now(), Duration::from_millis((period / 20).max(55)));
                rival.overwrite(site.next());
                rival.collect(gap);
                thread::sleep(gap.saturating_sub(since(started)));
            }
            rival.finish();
            poller.pause();
        }
    }
    drop(pollers);
    let [ours, theirs, slowly, quickly] = rivals.map(|rival| rival.latencies);
    distribution("Write to repair", &ours, ("floor", &theirs), [Some(1.3), Some(3.0)]);
    compare(
        "Write to repair, p50",
        percentile(&ours, 50),
        ("5 s poller", percentile(&slowly, 50)),
        None,
    );
    compare(
        "Write to repair, p50",
        percentile(&ours, 50),
        ("100 ms poller", percentile(&quickly, 50)),
        None,
    );
    let chart = chart::draw([
        ("cgwarden", &ours),
        ("floor", &theirs),
        ("poller, 100 ms", &quickly),
        ("poller, 5 s", &slowly),
    ])
    .unwrap();

    burst([(&site, agent.pid()), (&floor, bare.0.id())]);
    fairness::run(&site);
    floods::run(&site);
    denial::run(&site);
    scale(&site, &large);
    kills(&site, &floor, &bare);
    synchronize(&site);
    removals([(&site, agent.pid()), (&floor, bare.0.id())]);
    drop(bare);
    if Path::new(crate::init::MARKER).exists() {
        println!("\nguest file: latency.svg {chart}");
    } else {
        fs::write("latency.svg", chart).unwrap();
        println!("\nThe chart is in latency.svg.");
    }
}

fn log(site: &Site<'_>) -> std::path::PathBuf {
    site.agent.folder.join("log")
}

fn interleave<'a>(samples: usize, mut subjects: [(&'a Site<'_>, u32, &mut Rival<'a>); 2]) {
    for _ in 0..samples {
        for (site, pid, rival) in &mut subjects {
            rival.overwrite(site.next());
            rival.finish();
            settle(*pid, QUIET);
        }
    }
}

/// Each start, and a write to a cgroup that nobody manages, with no agent and with one. Returns the floor.
fn start_and_cost(site: &Site<'_>, floor: &Site<'_>) -> Helper {
    let (agent, list) = (site.agent, floor.list());
    let unmanaged = Cgroup::make(&site.containers[0].parent().parent().child("unmanaged").0);
    let mut file = fs::File::options().write(true).open(unmanaged.path("pids.max")).unwrap();
    let mut write = || {
        let started = now();
        (0..2000).for_each(|_| file.write_all(b"512").unwrap());
        since(started) / 2000
    };
    let ([mut loads, mut starts, mut without, mut with], mut woken) =
        ([(); 4].map(|()| Vec::new()), 0);
    let mut start_floor = || {
        let (mut tail, started) = (Tail::new(&log(floor)), now());
        let helper = Helper::start(&["floor", &list], &log(floor));
        loads.push(tail.next("loaded").0.saturating_sub(started));
        tail.next("watching");
        helper
    };
    for _ in 0..3 {
        agent.kill();
        agent.unpin();
        without.extend([(); 5].map(|()| write()));
        // Both start beside the pinned programs of an earlier agent, as at a restart.
        restart(agent);
        agent.kill();
        drop(start_floor());
        let mut rival = Rival::new();
        site.settings.iter().rev().take(CONTAINERS).for_each(|setting| rival.overwrite(setting));
        let mut command = agent.command(None);
        let log = fs::File::create(log(site)).unwrap();
        let mut started = None;
        starts.push(rival.count_writes(|| {
            started =
                Some(Helper(command.arg("run").args(FLAGS.split(' ')).stderr(log).spawn().unwrap()))
        }));
        let pid = started.as_ref().unwrap().0.id();
        settle(pid, Duration::from_millis(1500));
        let before = wake_ups(pid);
        with.extend([(); 5].map(|()| write()));
        woken += wake_ups(pid) - before;
    }
    let bare = start_floor();
    launch(agent);
    unmanaged.remove();
    compare(
        "Start to every container enforced",
        percentile(&starts, 50),
        ("floor's eBPF load", percentile(&loads, 50)),
        Some(2.0),
    );
    compare(
        "A write to an unmanaged cgroup",
        percentile(&with, 50),
        ("no agent", percentile(&without, 50)),
        None,
    );
    row("Wake-ups in 30,000 of those", [&woken.to_string(), "", ""], Some(("0", woken == 0)));
    bare
}

fn idle(site: &Site<'_>, poller: &Helper) {
    const SECONDS: u32 = 20;
    let pid = site.agent.pid();
    settle(pid, Duration::from_millis(1500));
    let read =
        || (counter(pid, "io", "syscr:"), wake_ups(pid), cpu_time(pid), cpu_time(poller.0.id()));
    let before = read();
    thread::sleep(Duration::from_secs(SECONDS.into()));
    let after = read();
    let (reads, woken) = (after.0 - before.0, after.1 - before.1);
    row("Idle: reads of any file in 20 s", [&reads.to_string(), "", ""], Some(("0", reads == 0)));
    row("Idle: wake-ups in 20 s", [&woken.to_string(), "", ""], Some(("2", woken <= 2)));
    compare(
        "Idle: CPU time a second",
        after.2.saturating_sub(before.2) / SECONDS,
        ("5 s poller", after.3.saturating_sub(before.3) / SECONDS),
        Some(0.1),
    );
}

/// The subject is stopped while the settings are overwritten, so that all of them are there at once.
fn burst(subjects: [(&Site<'_>, u32); 2]) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..3 {
        for ((site, pid), times) in subjects.iter().zip(&mut times) {
            let mut rival = Rival::new();
            freeze(*pid);
            site.settings.iter().for_each(|setting| rival.overwrite(setting));
            times.push(rival.count_writes(|| {
                nix::sys::signal::kill(
                    nix::unistd::Pid::from_raw(pid.cast_signed()),
                    nix::sys::signal::SIGCONT,
                )
                .unwrap()
            }));
            settle(*pid, Duration::from_millis(50));
            assert!(
                site.settings
                    .iter()
                    .all(|setting| fs::read_to_string(&setting.path).unwrap().trim()
                        == setting.wanted)
            );
        }
    }
    compare(
        &format!("All {} settings at once", CONTAINERS * FILES.len()),
        percentile(&times[0], 50),
        ("floor", percentile(&times[1], 50)),
        Some(1.5),
    );
}

fn scale(small: &Site<'_>, agent: &Agent) {
    write_policies(agent);
    launch(agent);
    let site = Site::new(agent, MANY);
    let resident = |agent: &Agent| {
        agent.kill();
        launch(agent);
        settle(agent.pid(), Duration::from_millis(1500));
        counter(agent.pid(), "status", "VmRSS:") << 10
    };
    let each = resident(agent).saturating_sub(resident(small.agent)) / (MANY - CONTAINERS) as u64;
    let (mut many, mut few) = (Rival::new(), Rival::new());
    interleave(300, [(&site, agent.pid(), &mut many), (small, small.agent.pid(), &mut few)]);
    compare(
        "10,000 containers: repair, p50",
        percentile(&many.latencies, 50),
        ("250", percentile(&few.latencies, 50)),
        Some(1.2),
    );
    row(
        "10,000 containers: memory for each",
        [&format!("{}.{} KiB", each >> 10, each % 1024 * 10 / 1024), "", ""],
        Some(("8 KiB", each <= 8192)),
    );
}

/// The clock starts as the OOM killer does, which the floor's record says. Only one subject runs at a time.
fn kills(site: &Site<'_>, floor: &Site<'_>, bare: &Helper) {
    let (mut tails, mut times) =
        ([Tail::new(&log(site)), Tail::new(&log(floor))], [Vec::new(), Vec::new()]);
    let hog = |site: &Site<'_>, index: usize| {
        let procs = site.containers[index].path("cgroup.procs");
        Helper::start(&["hog", procs.to_str().unwrap()], Path::new("/dev/null"))
    };
    for index in 0..60 {
        bare.pause();
        let ours = (hog(site, index), tails[0].next("OOM kill").0);
        bare.resume();
        times[0]
            .push(ours.1.saturating_sub(Duration::from_nanos(
                tails[1].next("OOM kill").1.parse().unwrap(),
            )));
        drop(ours);
        site.agent.while_frozen(|| {
            let (_hog, (time, started)) = (hog(floor, index), tails[1].next("OOM kill"));
            times[1].push(time.saturating_sub(Duration::from_nanos(started.parse().unwrap())));
        });
    }
    compare(
        "OOM kill to its log line, p50",
        percentile(&times[0], 50),
        ("floor", percentile(&times[1], 50)),
        Some(3.0),
    );
}

fn removals(subjects: [(&Site<'_>, u32); 2]) {
    let mut times = [Vec::new(), Vec::new()];
    let mut tails = subjects.map(|(site, _)| Tail::new(&log(site)));
    for index in CONTAINERS - 60..CONTAINERS {
        for (((site, pid), tail), times) in subjects.iter().zip(&mut tails).zip(&mut times) {
            settle(*pid, QUIET * 3);
            let (directory, started) = (site.containers[index].path(""), now());
            fs::remove_dir(directory).unwrap();
            times.push(tail.next("collected").0.saturating_sub(started));
        }
    }
    compare(
        "Removal to state freed and logged, p50",
        percentile(&times[0], 50),
        ("floor", percentile(&times[1], 50)),
        Some(3.0),
    );
}

/// To an agent with no state, for which every container is new.
fn synchronize(site: &Site<'_>) {
    let agent = site.agent;
    agent.kill();
    fs::remove_dir_all(agent.folder.join("state")).unwrap();
    let socket = NriSocket::open(agent);
    launch(agent);
    let mut runtime = socket.configure("");
    let (mut pods, containers): (Vec<_>, _) = site
        .containers
        .iter()
        .map(nri::message)
        .map(|request| (request.pod.unwrap(), request.container.unwrap()))
        .unzip();
    pods.dedup();
    let started = now();
    runtime.synchronize(&SynchronizeRequest { pods, containers, more: false });
    compare("NRI Synchronize", since(started), ("deadline", Duration::from_secs(2)), Some(0.25));
}
