//! Kills the agent at random moments, under a load of hooks, resizes, claims and drift.
//!
//! A policy halves each container's CPU quota. The resizes deliberately collide with the agent's own
//! replies and with earlier sizes, which the agent must tell apart from its edits coming back.

use std::{thread, time::Duration};

use cgwarden_proto::admin::ClaimRequest;
use fastrand::Rng;
use nix::{sys::signal, unistd::Pid};
use tonic::Status;

use crate::harness::{Agent, Container, Hook, MI, Pod, Resources, Runtime, files, until_eq, usual};

super::scenarios! {
    ten_crashes_lose_nothing,
    two_hundred_crashes_lose_nothing needs Time,
}

fn ten_crashes_lose_nothing() {
    crash(10, 1);
}

fn two_hundred_crashes_lose_nothing() {
    crash(200, 2);
}

/// How a resize picks the new quota.
#[derive(Clone, Copy, Debug)]
enum Resize {
    Random,
    /// To twice the current quota, so that the new reply equals the old request.
    Double,
    /// To exactly the value that the agent last replied.
    LastReply,
    /// Back to a quota that the container had before.
    EarlierSize,
    /// To a value that the agent replied before its last reply.
    EarlierReply,
}

/// Each container goes through these resizes in order, over and over.
const RESIZES: [Resize; 6] = [
    Resize::LastReply,
    Resize::Double,
    Resize::EarlierSize,
    Resize::Random,
    Resize::EarlierSize,
    Resize::EarlierReply,
];

/// The kernel refuses a quota below this many microseconds.
const MIN_QUOTA: i64 = 1000;

/// Returns one of a few quotas, of which many are half of another.
fn random_quota(random: &mut Rng) -> i64 {
    random.i64(1..=10) * 16_000
}

/// A container, with what the agent has acknowledged of it.
struct Acknowledged<'a> {
    app: Container<'a>,
    /// The hooks that it still has to go through. Kubelet repeats a call that failed.
    due: Vec<Hook>,
    /// The quota that the agent must take for the runtime's own.
    quota: i64,
    /// The quotas that it had before, the oldest first.
    earlier: Vec<i64>,
    /// The quota in each of kubelet's resizes, for the message of a failure.
    resizes: Vec<i64>,
    /// An operator's `pids.max`, and whether the agent has answered that request.
    claim: Option<(u32, bool)>,
}

impl Acknowledged<'_> {
    fn resize(&mut self, random: &mut Rng) {
        let earlier = random.choice(&self.earlier).copied().unwrap_or(self.quota);
        let asked = match RESIZES[self.resizes.len() % RESIZES.len()] {
            Resize::Random => random_quota(random),
            Resize::Double => self.quota * 2,
            Resize::LastReply => self.quota / 2,
            Resize::EarlierSize => earlier,
            Resize::EarlierReply => earlier / 2,
        };
        let asked = asked.max(2 * MIN_QUOTA);
        // Without a Pod spec, a request for the last reply looks exactly like the runtime handing
        // that reply back. "The runtime's values" in docs/architecture.md says that it changes nothing.
        if asked != self.quota / 2 {
            self.earlier.push(self.quota);
            self.quota = asked;
        }
        self.resizes.push(asked);
        self.app.request.container_resources.as_mut().unwrap().cpu_quota = asked;
        self.due = vec![Hook::PreUpdate];
    }

    fn go_on(&mut self, agent: &Agent) -> Result<(), Status> {
        while let Some(hook) = self.due.last().copied() {
            self.app.try_hook(hook)?;
            // Check every reply, because the next resize would hide a wrong one.
            assert_eq!(
                self.app.resources().cpu_quota,
                self.quota / 2,
                "{hook:?} after the quotas {:?} and the resizes {:?}",
                self.earlier,
                self.resizes
            );
            match hook {
                Hook::PreStart => self.app.make(),
                Hook::PreUpdate => self.app.rewrite(false),
                _ => {}
            }
            self.due.pop();
        }
        if let Some((pids, is_answered @ false)) = &mut self.claim {
            let values = [("pids.max".into(), pids.to_string())].into();
            let request = ClaimRequest {
                target: self.app.id.clone(),
                manager: "m".into(),
                values,
                force_conflicts: true,
                ..Default::default()
            };
            agent.runtime.block_on(agent.admin().apply(request))?;
            *is_answered = true;
        }
        Ok(())
    }
}

/// Makes one random thing happen on the node.
fn act<'a>(pod: &Pod<'a>, all: &mut Vec<Acknowledged<'a>>, random: &mut Rng) {
    let index = random.usize(..all.len().max(1));
    match random.u8(..12) {
        _ if all.len() < 6 => {
            let quota = random_quota(random);
            let app = pod.container(
                &format!("app-{}", random.u32(..)),
                Resources { cpu_quota: quota, ..usual() },
                Runtime::default(),
            );
            all.push(Acknowledged {
                app,
                due: vec![Hook::PostStart, Hook::PreStart, Hook::PreCreate],
                quota,
                earlier: Vec::new(),
                resizes: Vec::new(),
                claim: None,
            });
        }
        0 => all.swap_remove(index).app.exit(),
        1..6 => all[index].resize(random),
        6 => all[index].claim = Some((random.u32(100..200), false)),
        7..10 => all[index].app.write("pids.max", 7),
        _ => all[index].app.write(files().huge, 8 * MI),
    }
}

fn crash(times: u32, seed: u64) {
    let (agent, mut random) = (Agent::prepare(""), Rng::with_seed(seed));
    agent.write_policy(
        "p",
        "container: {cpu: {limit: 50%}, hugetlb: {2MB: 2Mi}, unified: {pids.max: 64}}",
    );
    agent.launch(None);
    let (pod, mut all) = (agent.pod("web"), Vec::<Acknowledged<'_>>::new());
    // A slow machine does less between two crashes. Go on until some container has had every resize.
    let (mut crash, mut most_resizes) = (0, 0);
    while crash < times || most_resizes < RESIZES.len() {
        crash += 1;
        let (pid, moment) =
            (Pid::from_raw(agent.pid().cast_signed()), Duration::from_millis(random.u64(..600)));
        let killer = thread::spawn(move || {
            thread::sleep(moment);
            signal::kill(pid, signal::SIGKILL).unwrap();
        });
        while all.iter_mut().try_for_each(|one| one.go_on(&agent)).is_ok() && !killer.is_finished()
        {
            act(&pod, &mut all, &mut random);
            most_resizes = all.iter().map(|one| one.resizes.len()).fold(most_resizes, usize::max);
        }
        killer.join().unwrap();
        agent.kill();
        // eBPF takes far longer to load than inotify, so only every tenth start uses it.
        agent.launch(Some("without-btf").filter(|_| crash % 10 != 0));
        let tracked = agent.containers();
        for one in all.iter().filter(|one| !one.due.contains(&Hook::PreStart)) {
            assert!(
                tracked.iter().any(|container| container.id == one.app.id),
                "crash {crash} lost a container"
            );
        }
    }
    for one in &mut all {
        one.go_on(&agent).unwrap();
        one.app.expect(files().quota, one.quota / 2);
        one.app.expect("pids.max", one.claim.map_or(64, |(pids, _)| pids));
        one.app.expect(files().huge, 2 * MI);
    }
    until_eq("the containers", &all.len(), || agent.containers().len());
    assert!(!agent.log().contains("panicked") && agent.metric("store_errors_total") == 0);
}
