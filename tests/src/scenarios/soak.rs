//! Kills the agent at random moments, while its disk, its log and its clients are in trouble.
//!
//! A policy halves each container's CPU quota. The sizes never collide with a reply, because an
//! agent that could store nothing cannot tell such a resize from its own edit. `crashes` covers those.

use std::{
    net::TcpStream,
    os::unix::net::UnixStream,
    thread,
    time::{Duration, Instant},
};

use cgwarden_proto::admin::ClaimRequest;
use fastrand::Rng;
use nix::{
    sys::signal::{self, SIGKILL},
    unistd::Pid,
};

use crate::harness::{
    Agent, BlockedLog, Container, Cri, Flood, Hook, Pod, Resources, Runtime, StateDisk, files,
    until_eq, usual,
};

super::scenarios! {
    twelve_crashes_in_trouble,
    a_first_500_crashes_in_trouble needs Time,
    a_second_500_crashes_in_trouble needs Time,
}

fn twelve_crashes_in_trouble() {
    soak(12, 0);
}

fn a_first_500_crashes_in_trouble() {
    soak(500, 1);
}

fn a_second_500_crashes_in_trouble() {
    soak(500, 2);
}

/// An emulated guest can stall any process for longer than a hook's deadline, so this only catches a
/// hook that hangs. The soak prints the real times.
const HOOK_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Disk {
    Healthy,
    Frozen,
    Full,
    ReadOnly,
}

struct Resident<'a> {
    app: Container<'a>,
    /// The quota that kubelet last asked for.
    quota: i64,
    /// The values that `pids.max` may have: the last one that was acknowledged, and those tried since.
    pids: Vec<u32>,
}

struct Node<'a> {
    agent: &'a Agent,
    cri: Cri,
    pod: Pod<'a>,
    residents: Vec<Resident<'a>>,
    random: Rng,
    hook_times: Vec<Duration>,
}

impl Node<'_> {
    /// Returns a quota that is not half of another.
    fn random_quota(&mut self) -> i64 {
        self.random.i64(51..100) * 2000
    }

    /// Calls a hook. The proxy goes on without a reply if the agent is dead.
    fn hook(&mut self, index: usize, hook: Hook) {
        let (Resident { app, quota, .. }, started) = (&mut self.residents[index], Instant::now());
        match app.try_hook(hook) {
            Ok(()) => self.hook_times.push(started.elapsed()),
            Err(status) => {
                assert!(std::error::Error::source(&status).is_some(), "the agent answered {status}")
            }
        }
        assert!(started.elapsed() < HOOK_LIMIT, "{hook:?} took {:?}", started.elapsed());
        let stored = app.resources().cpu_quota;
        assert!([*quota, *quota / 2].contains(&stored), "{hook:?} made {stored} of {quota}");
    }

    fn start(&mut self) {
        let (quota, name) = (self.random_quota(), format!("app-{}", self.random.u32(..)));
        let app = self.pod.container(
            &name,
            Resources { cpu_quota: quota, ..usual() },
            Runtime::default(),
        );
        self.residents.push(Resident { app, quota, pids: vec![64] });
        let index = self.residents.len() - 1;
        self.hook(index, Hook::PreCreate);
        self.hook(index, Hook::PreStart);
        self.residents[index].app.make();
        self.cri.store(&self.residents[index].app);
        self.hook(index, Hook::PostStart);
    }

    fn update(&mut self, index: usize, is_resize: bool) {
        if is_resize {
            let quota = self.random_quota();
            let resident = &mut self.residents[index];
            resident.quota = quota;
            resident.app.request.container_resources.as_mut().unwrap().cpu_quota = quota;
        }
        self.hook(index, Hook::PreUpdate);
        self.cri.store(&self.residents[index].app);
        self.residents[index].app.rewrite(false);
    }

    fn claim(&mut self, index: usize) {
        let (Resident { app, pids, .. }, value) =
            (&mut self.residents[index], self.random.u32(100..200));
        let request = ClaimRequest {
            target: app.id.clone(),
            manager: "m".into(),
            values: [("pids.max".into(), value.to_string())].into(),
            force_conflicts: true,
            ..Default::default()
        };
        if self.agent.runtime.block_on(self.agent.admin().apply(request)).is_ok() {
            pids.clear();
        }
        pids.push(value);
    }

    /// Makes one random thing happen. The first container stays, for the flood to write to.
    fn act(&mut self, disk: Disk) {
        let index = self.random.usize(..self.residents.len().max(1));
        match self.random.u8(..10) {
            _ if self.residents.len() < 5 => self.start(),
            0 if index > 0 => {
                let mut app = self.residents.swap_remove(index).app;
                self.cri.remove(&app);
                app.exit();
            }
            0..4 => self.update(index, true),
            4..6 => self.update(index, false),
            // A command would spend the whole round waiting for a frozen disk.
            6..8 if disk != Disk::Frozen => self.claim(index),
            _ => self.residents[index].app.write("pids.max", 7),
        }
    }

    fn expect_convergence(&mut self) {
        until_eq("the containers", &self.residents.len(), || self.agent.containers().len());
        for Resident { app, quota, pids } in &self.residents {
            app.expect(files().quota, quota / 2);
            crate::harness::wait_for("an acknowledged pids.max", || {
                let found = app.read("pids.max");
                if pids.iter().any(|one| one.to_string() == found) {
                    Ok(())
                } else {
                    Err((found, pids))
                }
            });
        }
    }
}

fn soak(crashes: u32, seed: u64) {
    let mut agent = Agent::prepare("");
    agent.has_real_deadline = true;
    agent.write_policy("p", "container: {cpu: {limit: 50%}, unified: {pids.max: 64}}");
    let (disk, cri, blocked) = (StateDisk::mount(&agent), Cri::serve(&agent), BlockedLog::new());
    agent.launch(None);
    let (pod, random) = (agent.pod("web"), Rng::with_seed(seed));
    let mut node =
        Node { agent: &agent, cri, pod, residents: Vec::new(), random, hook_times: Vec::new() };
    node.start();
    agent.kill();

    for crash in 0..crashes {
        let faults = [Disk::Healthy, Disk::Frozen, Disk::Full, Disk::ReadOnly, Disk::Healthy];
        // The first rounds have each fault once, however few there are.
        let fault = faults
            .get(crash as usize)
            .copied()
            .unwrap_or_else(|| node.random.choice(faults).unwrap());
        disk.set_read_only(fault == Disk::ReadOnly);
        // eBPF takes far longer to load than inotify, so only every tenth start uses it.
        let confinement = Some("without-btf").filter(|_| crash % 10 != 0);
        if node.random.bool() {
            agent.launch_with_log(confinement, blocked.stderr());
        } else {
            agent.launch(confinement);
        }
        match fault {
            Disk::Frozen => disk.freeze(),
            Disk::Full => disk.fill(),
            Disk::Healthy | Disk::ReadOnly => {}
        }
        let connect = |_| {
            (
                TcpStream::connect(agent.address()).unwrap(),
                UnixStream::connect(agent.folder.join("hooks.sock")).unwrap(),
            )
        };
        let _idle: Vec<_> = (0..node.random.u8(..20)).map(connect).collect();
        let flooded = node.residents[0].app.cgroup.clone();
        let flood = Flood::start(usize::from(node.random.u8(..4) == 0), move || {
            flooded.write("pids.max", 9)
        });

        for _ in 0..node.random.u8(..4) {
            node.act(fault);
        }
        let (pid, moment) = (Pid::from_raw(agent.pid().cast_signed()), node.random.u64(..500));
        thread::scope(|scope| {
            let killer = scope.spawn(|| {
                thread::sleep(Duration::from_millis(moment));
                signal::kill(pid, SIGKILL).unwrap();
                // A process that waits for a frozen disk cannot die.
                if fault == Disk::Frozen {
                    disk.thaw();
                }
            });
            for _ in (0..12).take_while(|_| !killer.is_finished()) {
                node.act(fault);
            }
        });
        agent.kill();
        drop(flood);
        if fault == Disk::Full {
            disk.free();
        }
        if crash % 50 == 49 || crash == crashes - 1 {
            disk.set_read_only(false);
            agent.launch(None);
            node.expect_convergence();
            agent.kill();
        }
    }
    assert!(!agent.log().contains("panicked"));
    node.hook_times.sort();
    let at = |percent: usize| node.hook_times[(node.hook_times.len() - 1) * percent / 100];
    println!(
        "{} hooks were answered: p50 {:.0?}, p99 {:.0?}, the slowest {:.0?}",
        node.hook_times.len(),
        at(50),
        at(99),
        at(100)
    );
}
