//! Finds the containers that their CPU limit slows although they need no more CPU in the long run.
//!
//! The kernel's counters cover a container's whole life, so they do not say when it was throttled.

use std::time::Duration;

use cgwarden_proto::admin::Finding;
use serde_json::json;

use super::{
    facts::{Cpu, Facts, Throttling},
    remedy::{Remedy, finding},
};

/// Fewer throttled periods than this can be chance.
const LEAST_THROTTLED: u64 = 10;
const LEAST_THROTTLED_PERCENT: u64 = 5;
/// Above this share of its limit a container has too little unused time to save up.
const MOST_USE_PERCENT: u64 = 70;
/// A start that is throttled for less time than this is not worth a boost.
const LEAST_SLOW_START: Duration = Duration::from_secs(2);
/// Without probes, only the counters of a container that is younger than this tell of its start.
const YOUNG: Duration = Duration::from_mins(10);

/// Returns the findings, and adds to `notes` what a policy cannot mend.
pub(super) fn findings(facts: &Facts, notes: &mut Vec<String>) -> Vec<Finding> {
    let Some((age, cpu)) =
        facts.running.as_ref().and_then(|one| Some((one.age, one.cpu.as_ref()?)))
    else {
        return Vec::new();
    };
    let by_pod = cpu.of_pod.throttled > cpu.own.throttled;
    let counts = if by_pod { cpu.of_pod } else { cpu.own };
    let whose = if by_pod { "its pod's limit" } else { "its limit" };
    let throttled = format!(
        "It was throttled by {whose} in {} of the {} periods in which it had work ({}%).",
        counts.throttled,
        counts.periods,
        percent(counts.throttled, counts.periods)
    );
    if let Some(start) = slow_start(cpu, counts, age) {
        let summary = format!(
            "It starts slowly under its CPU limit of {}m. A boost gives it more until it is ready.",
            cpu.limit
        );
        let boost = Remedy::Policy("boost", json!({"boost": {"cpu": "400%"}}));
        return vec![finding(facts, "slow-start", summary, vec![start, throttled], boost)];
    }
    if counts.throttled < LEAST_THROTTLED
        || percent(counts.throttled, counts.periods) < LEAST_THROTTLED_PERCENT
    {
        return Vec::new();
    }
    let average =
        u64::try_from(cpu.used.as_micros() * 1000 / age.as_micros().max(1)).unwrap_or(u64::MAX);
    if percent(average, cpu.limit) > MOST_USE_PERCENT {
        notes.push(format!(
            "{} is throttled, and uses {average}m of its {}m on average. Burst would not help: unless it is still starting, it needs a higher limit.",
            facts.name(),
            cpu.limit
        ));
        return Vec::new();
    }
    let used = format!(
        "It has used {average}m on average in {}, under a limit of {}m.",
        show(age),
        cpu.limit
    );
    let quota = cpu.period * u32::try_from(cpu.limit).unwrap_or(u32::MAX) / 1000;
    let higher = Remedy::Limit("cpu", format!("{}m", cpu.limit * 2));
    let (advice, remedy) = match cpu.burst {
        None => ("This kernel has no burst, so its spikes need a higher limit.", higher),
        Some(burst) if burst >= quota => (
            "Its spikes do not fit into the most burst that the kernel allows, so they need a higher limit.",
            higher,
        ),
        Some(_) => (
            "Burst lets it spend unused CPU time on its spikes.",
            Remedy::Policy("burst", json!({"container": {"cpu": {"burst": "100%"}}})),
        ),
    };
    let summary = format!("It is throttled although its average use is low. {advice}");
    vec![finding(facts, "throttled", summary, vec![throttled, used], remedy)]
}

/// Returns the evidence if the throttling is explained by the container's start.
fn slow_start(cpu: &Cpu, counts: Throttling, age: Duration) -> Option<String> {
    let time_of = |periods: u64| cpu.period * u32::try_from(periods).unwrap_or(u32::MAX);
    let throttled = time_of(counts.throttled);
    if throttled < LEAST_SLOW_START {
        return None;
    }
    if let Some(took) = cpu.ready_after {
        let is_as_long = (took / 2..=took * 3 / 2).contains(&throttled);
        return is_as_long.then(|| {
            format!(
                "It took {} to turn ready, and has been throttled for about {}.",
                show(took),
                show(throttled)
            )
        });
    }
    // Spikes leave periods between them that are not throttled, and a busy container never rests.
    let is_one_stretch = percent(counts.throttled, counts.periods) >= 80;
    let has_rested = time_of(counts.periods) < age * 4 / 5;
    (age < YOUNG && is_one_stretch && has_rested).then(|| {
        format!(
            "It started {} ago, ran at its limit for about {}, and has done little else.",
            show(age),
            show(throttled)
        )
    })
}

fn percent(part: u64, whole: u64) -> u64 {
    part.saturating_mul(100) / whole.max(1)
}

fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let rounded = if seconds > 3600 { seconds - seconds % 60 } else { seconds };
    humantime::format_duration(Duration::from_secs(rounded)).to_string()
}
