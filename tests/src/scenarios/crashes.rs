//! `kill -9` at random moments, under a load of hooks, claims and drift.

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

/// A container, with what the agent has acknowledged of it.
struct Acknowledged<'a> {
    app: Container<'a>,
    /// The hooks that it still has to go through. Kubelet repeats a call that failed.
    due: Vec<Hook>,
    quota: i64,
    /// An operator's `pids.max`, and whether the agent has answered that request.
    claim: Option<(u32, bool)>,
}

impl Acknowledged<'_> {
    fn go_on(&mut self, agent: &Agent) -> Result<(), Status> {
        while let Some(hook) = self.due.last().copied() {
            self.app.try_hook(hook)?;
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

/// One more thing happens on the node.
fn act<'a>(pod: &Pod<'a>, all: &mut Vec<Acknowledged<'a>>, random: &mut Rng) {
    // Odd, so that half of one is never another.
    let quota = random.i64(5..40) * 2000 + 1000;
    let index = random.usize(..all.len().max(1));
    match random.u8(..8) {
        _ if all.len() < 6 => {
            let app = pod.container(
                &format!("app-{}", random.u32(..)),
                Resources { cpu_quota: quota, ..usual() },
                Runtime::default(),
            );
            all.push(Acknowledged {
                app,
                due: vec![Hook::PostStart, Hook::PreStart, Hook::PreCreate],
                quota,
                claim: None,
            });
        }
        0 => all.swap_remove(index).app.exit(),
        1 => {
            all[index].app.request.container_resources.as_mut().unwrap().cpu_quota = quota;
            (all[index].quota, all[index].due) = (quota, vec![Hook::PreUpdate]);
        }
        2 => all[index].claim = Some((random.u32(100..200), false)),
        3..6 => all[index].app.write("pids.max", 7),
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
    for crash in 1..=times {
        let (pid, moment) =
            (Pid::from_raw(agent.pid().cast_signed()), Duration::from_millis(random.u64(..600)));
        let killer = thread::spawn(move || {
            thread::sleep(moment);
            signal::kill(pid, signal::SIGKILL).unwrap();
        });
        while all.iter_mut().try_for_each(|one| one.go_on(&agent)).is_ok() && !killer.is_finished()
        {
            act(&pod, &mut all, &mut random);
        }
        killer.join().unwrap();
        agent.kill();
        // eBPF takes far longer to load, so it has every tenth life.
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
