//! What a process that writes cgroup files in a tight loop costs the agent and the other pods.

use std::{path::Path, thread, time::Duration};

use super::{
    baselines::Helper,
    probe::{Rival, cpu_time, now, settle, since},
    site::{Setting, Site},
    table::{compare, percentile, row},
};

/// The fights have been slowed down and merged by this time.
const WARM_UP: Duration = Duration::from_secs(5);
const SPAN: Duration = Duration::from_secs(10);
const KILLS: usize = 20;

pub fn run(site: &Site<'_>) {
    let (agent, count) = (site.agent, site.containers.len());
    // The second sixth of the settings are the quotas.
    let quotas = &site.settings[count..2 * count];
    let [mut quiet, mut flooded] = [(); 2].map(|()| Rival::new());
    let mut shares = Vec::new();
    for _ in 0..2 {
        super::launch::restart(agent);
        repair_others(site, &quotas[0], &mut quiet);
        let _writer = writer(&quotas[..1]);
        shares.push(share_of_cpu(agent.pid()));
        repair_others(site, &quotas[0], &mut flooded);
    }
    report_share("The agent's CPU beside one tight writer", shares[0].max(shares[1]), 10);
    let baseline = ("quiet node", percentile(&quiet.latencies, 50));
    compare(
        "Other pods' repair beside it, p50",
        percentile(&flooded.latencies, 50),
        baseline,
        Some(2.0),
    );

    super::launch::restart(agent);
    let sweeper = writer(quotas);
    report_share(
        "The agent's CPU beside one that sweeps all containers",
        share_of_cpu(agent.pid()),
        25,
    );
    let lost = lost_records(site);
    row(
        &format!("Of {KILLS} OOM kills and {KILLS} removals in that flood, those without a record"),
        [&lost.to_string(), "", ""],
        Some(("0", lost == 0)),
    );
    drop(sweeper);
    settle(agent.pid(), Duration::from_millis(1500));
    super::launch::restart(agent);
}

fn writer(settings: &[Setting]) -> Helper {
    let paths = settings.iter().map(|setting| setting.path.to_str().unwrap());
    let arguments: Vec<_> = ["flood", settings[0].foreign].into_iter().chain(paths).collect();
    Helper::start(&arguments, Path::new("/dev/null"))
}

fn repair_others<'a>(site: &'a Site<'_>, flooded: &Setting, rival: &mut Rival<'a>) {
    let others = std::iter::repeat_with(|| site.next());
    for setting in others.filter(|one| one.path.parent() != flooded.path.parent()).take(150) {
        thread::sleep(Duration::from_millis(20));
        rival.overwrite(setting);
        rival.finish();
    }
}

fn share_of_cpu(pid: u32) -> f64 {
    thread::sleep(WARM_UP);
    let (started, before) = (now(), cpu_time(pid));
    thread::sleep(SPAN);
    cpu_time(pid).saturating_sub(before).div_duration_f64(since(started))
}

fn report_share(what: &str, share: f64, most_percent: u32) {
    let is_met = share * 100.0 <= most_percent.into();
    row(
        what,
        [&format!("{:.1}%", share * 100.0), "", ""],
        Some((&format!("{most_percent}%"), is_met)),
    );
}

/// Only a record gives a kill its victim, and a removal the trigger `kernel`.
fn lost_records(site: &Site<'_>) -> usize {
    let agent = site.agent;
    let before = agent.events("oom").len();
    let pod = agent.pod("victims");
    for number in 0..KILLS {
        let resources =
            crate::harness::Resources { oom_score_adj: 0, ..crate::harness::with_memory(16) };
        let app = super::site::start(
            &pod,
            &format!("app-{number}"),
            resources,
            &[("memory.max", "16777216"), ("memory.swap.max", "0")],
        );
        let procs = app.path("cgroup.procs");
        Helper::start(&["hog", procs.to_str().unwrap()], Path::new("/dev/null")).0.wait().unwrap();
        app.remove();
    }
    agent.expect_metric("gc_total", KILLS.try_into().unwrap());
    let kills = agent.expect_events("oom", before + KILLS);
    let unnamed = kills[before..].iter().filter(|event| event["victims"][0].is_null()).count();
    let by_record = usize::try_from(agent.metric("gc_total trigger=\"kernel\"")).unwrap();
    pod.delete();
    unnamed + KILLS - by_record
}
