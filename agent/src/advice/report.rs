//! Collects the findings on all containers, and says which could not be judged.

use std::time::Duration;

use cgwarden_proto::admin::AdviseResponse;

use super::{cpu, facts::Facts, memory};

/// A younger container's counters can show a problem, but cannot rule one out.
const LEAST_AGE: Duration = Duration::from_mins(5);
const MAX_NAMED: usize = 5;

pub fn report(all: &[Facts]) -> AdviseResponse {
    let (mut findings, mut notes, mut young) = (Vec::new(), Vec::new(), Vec::new());
    for facts in all {
        let (findings_before, notes_before) = (findings.len(), notes.len());
        findings.extend(memory::findings(facts));
        findings.extend(cpu::findings(facts, &mut notes));
        let is_judged = findings.len() > findings_before || notes.len() > notes_before;
        if !is_judged && facts.running.as_ref().is_some_and(|running| running.age < LEAST_AGE) {
            young.push(facts.name());
        }
    }
    if !young.is_empty() {
        let more = young.len().saturating_sub(MAX_NAMED);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        young.truncate(MAX_NAMED);
        notes.push(format!(
            "There is too little data on {}{more}, with less than {} minutes of running. Ask again later.",
            young.join(", "),
            LEAST_AGE.as_secs() / 60
        ));
    }
    let running = || all.iter().filter_map(|facts| facts.running.as_ref());
    if running().any(|running| running.reclaim.is_none()) {
        notes.push(
            "Reclaim by neighbours is not judged, because cgroup v1 has no protection against it."
                .into(),
        );
    }
    AdviseResponse { findings, notes, containers: running().count() as u64 }
}
