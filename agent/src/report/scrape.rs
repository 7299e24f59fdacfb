//! The metrics that are worked out at each scrape.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use cgwarden_model::{event::LimitHit, identity::Name, setting::State};
use metrics::{counter, describe_counter, describe_gauge, gauge};

use super::{
    label::label,
    workloads::{CounterSeries, StallSeries},
};
use crate::{
    claims::gates::Phase,
    queue::{Rejection, Tally},
};

/// The values that are worked out from the ledger at each scrape, so that their series can end.
#[derive(Debug, Default)]
pub struct ScrapeSnapshot {
    pub pods: usize,
    pub containers: usize,
    pub policies: usize,
    pub policy_errors: usize,
    pub watches: usize,
    pub paused: usize,
    pub claims: usize,
    pub unenforced: BTreeMap<State, usize>,
    pub oom: OomSeries,
    pub stalls: StallSeries,
    pub counters: CounterSeries,
    pub levels: Vec<Tally>,
    /// The number of pods at each stage of a gated change.
    pub rollouts: BTreeMap<&'static str, usize>,
}

/// OOM kills by namespace, pod and container name, so that a count outlasts a restart of its container.
#[derive(Clone, Debug, Default)]
pub struct OomSeries(BTreeMap<[String; 3], (u64, BTreeMap<LimitHit, SystemTime>)>);

impl OomSeries {
    fn key(name: &Name) -> [String; 3] {
        [&name.namespace, &name.pod, &name.container].map(|part| part.clone().unwrap_or_default())
    }

    pub fn count(&mut self, name: &Name, victims: u64, limit: LimitHit) {
        let (total, last) = self.0.entry(Self::key(name)).or_default();
        *total += victims;
        last.insert(limit, SystemTime::now());
    }

    /// Keeps or creates one series for each of these names, and drops the rest. A pod among them
    /// also keeps its series of the kills outside its known containers, if it has one.
    pub fn keep_for(&mut self, names: impl Iterator<Item = Name>) {
        let mut old = std::mem::take(&mut self.0);
        for name in names {
            let key = Self::key(&name);
            self.0.extend(old.remove_entry(&Self::key(&Name { container: None, ..name })));
            let series = old.remove(&key).unwrap_or_default();
            self.0.entry(key).or_insert(series);
        }
    }
}

impl ScrapeSnapshot {
    #[expect(clippy::cast_precision_loss, reason = "the counts are far below 2^53")]
    pub(super) fn record(&self) {
        for (name, help, count) in [
            ("cgwarden_pods", "Pods that are tracked.", self.pods),
            ("cgwarden_containers", "Containers that are tracked.", self.containers),
            ("cgwarden_policies", "Policies in force.", self.policies),
            ("cgwarden_pauses", "Pauses in force, of the node, a pod or a container.", self.paused),
            ("cgwarden_operator_claims", "Claims made with set or apply.", self.claims),
            ("cgwarden_policy_errors", "Problems in the policies.", self.policy_errors),
            (
                "cgwarden_watched_cgroups",
                "Cgroup directories that the observer watches.",
                self.watches,
            ),
        ] {
            describe_gauge!(name, help);
            gauge!(name).set(count as f64);
        }
        describe_gauge!("cgwarden_settings_unenforced", "Wanted settings that are not in force.");
        for state in State::UNENFORCED {
            let count = self.unenforced.get(state).copied().unwrap_or_default();
            gauge!("cgwarden_settings_unenforced", "reason" => state.name()).set(count as f64);
        }
        describe_gauge!("cgwarden_rollout_pods", "Pods at each stage of a gated change.");
        for stage in Phase::NAMES {
            gauge!("cgwarden_rollout_pods", "stage" => stage)
                .set(self.rollouts.get(stage).copied().unwrap_or_default() as f64);
        }
        self.record_levels();

        describe_counter!("cgwarden_oom_kills_total", "Processes that the OOM killer killed.");
        describe_gauge!("cgwarden_last_oom_timestamp_seconds", "When the OOM killer last killed.");
        for (names, (total, last)) in &self.oom.0 {
            let labels: Vec<_> = ["namespace", "pod", "container"]
                .into_iter()
                .zip(names.iter().map(|name| label(name)))
                .collect();
            counter!("cgwarden_oom_kills_total", &labels).absolute(*total);
            for (limit, time) in last {
                let labels = [&labels[..], &[("limit", limit.name().to_owned())]].concat();
                gauge!("cgwarden_last_oom_timestamp_seconds", &labels)
                    .set(time.duration_since(UNIX_EPOCH).unwrap_or_default());
            }
        }
    }

    #[expect(clippy::cast_precision_loss, reason = "the counts are far below 2^53")]
    fn record_levels(&self) {
        describe_gauge!("cgwarden_level_seats", "How much work a priority level runs at once.");
        describe_gauge!("cgwarden_level_running", "Work that has a seat.");
        describe_gauge!("cgwarden_level_waiting", "Work that is queued for a seat.");
        describe_counter!("cgwarden_level_dispatched_total", "Work that was given a seat.");
        describe_counter!("cgwarden_level_rejected_total", "Work that was turned away.");
        for Tally { name, seats, running, waiting, dispatched, rejected } in &self.levels {
            for (what, count) in [("seats", seats), ("running", running), ("waiting", waiting)] {
                gauge!(format!("cgwarden_level_{what}"), "level" => name.clone())
                    .set(*count as f64);
            }
            counter!("cgwarden_level_dispatched_total", "level" => name.clone())
                .absolute(*dispatched);
            for (reason, count) in Rejection::ALL.iter().zip(rejected) {
                counter!("cgwarden_level_rejected_total", "level" => name.clone(), "reason" => reason.name()).absolute(*count);
            }
        }
    }
}
