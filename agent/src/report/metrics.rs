//! Prometheus metrics. Their names and labels are a public contract.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use cgwarden_model::event::{Detail, Event, Trigger};
use metrics::{
    counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
    with_local_recorder,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::{bound::Bound, label::label, scrape::ScrapeSnapshot, stderr::LOG_BUFFER, workloads};
use crate::observer::{Choice, WriteCounts, backend_name};

const BUCKETS: [f64; 13] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];
/// These processes always get their own value of the `writer` label, and so do the first
/// [`MAX_OTHER_WRITERS`] other processes.
const USUAL_WRITERS: [&str; 8] =
    ["systemd", "kubelet", "runc", "crun", "containerd", "crio", "dockerd", "koordlet"];
const MAX_OTHER_WRITERS: usize = 24;

/// The counters and histograms that last as long as the agent.
pub struct Metrics {
    recorder: PrometheusRecorder,
    writers: Mutex<BTreeSet<String>>,
}

fn show_observer(choice: &Choice) {
    const NAME: &str = "cgwarden_observer_feature_info";
    describe_gauge!(NAME, "How each kind of kernel event is seen, and why in no better way.");
    let labels = [
        ("feature", choice.feature.name()),
        ("mechanism", choice.mechanism_name()),
        ("reason", choice.reason.as_ref().map_or("best", |reason| reason.cause)),
    ];
    gauge!(NAME, &labels).set(1);
}

impl Metrics {
    pub fn new(observers: &[Choice]) -> Self {
        let backend = backend_name(observers);
        let builder =
            PrometheusBuilder::new().set_buckets(&BUCKETS).expect("the buckets are not empty");
        let metrics = Self { recorder: builder.build_recorder(), writers: Mutex::default() };
        metrics.with(|| {
            describe_counter!("cgwarden_hook_requests_total", "Hook calls.");
            describe_histogram!("cgwarden_hook_duration_seconds", "Time to answer a hook call.");
            describe_counter!("cgwarden_drift_total", "Settings that another process changed.");
            describe_histogram!(
                "cgwarden_repair_duration_seconds",
                "Time from a foreign write to its repair."
            );
            describe_counter!(
                "cgwarden_reapplied_total",
                "Settings put back during a start or an update; not drift."
            );
            describe_counter!(
                "cgwarden_late_containers_total",
                "Containers whose creation the agent missed."
            );
            describe_counter!("cgwarden_gc_total", "Containers that ended, by what showed it.");
            describe_counter!(
                "cgwarden_leftovers_removed_total",
                "Empty cgroups that the runtime left behind."
            );
            describe_counter!(
                "cgwarden_store_errors_total",
                "Failures to open or write the database."
            );
            describe_counter!(
                "cgwarden_events_dropped_total",
                "Events that came too fast to be stored."
            );
            describe_gauge!("cgwarden_connected", "Whether the last exchange with a peer worked.");
            describe_counter!("cgwarden_node_reports_total", "Writes of this node's CgroupNode.");
            describe_counter!("cgwarden_pod_events_total", "Events for the Kubernetes API.");
            describe_histogram!(
                "cgwarden_level_wait_duration_seconds",
                "Time for which work that found its level full waited."
            );
            describe_gauge!("cgwarden_observer_info", "The observer in use.");
            describe_counter!(
                "cgwarden_observer_lost_events_total",
                "Kernel events that were lost."
            );
            describe_counter!(
                "cgwarden_log_lines_dropped_total",
                "Log lines that were dropped because standard error was not read."
            );
            describe_counter!(
                "cgwarden_bound_reached_total",
                "Times that a queue, a pool or a number of connections was at its bound."
            );
            gauge!("cgwarden_observer_info", "backend" => backend).set(1);
            observers.iter().for_each(show_observer);
            for bound in Bound::ALL {
                counter!("cgwarden_bound_reached_total", "bound" => bound.name()).increment(0);
            }
            for trigger in Trigger::ALL {
                counter!("cgwarden_gc_total", "trigger" => trigger.name()).increment(0);
            }
            for name in [
                "reapplied",
                "late_containers",
                "leftovers_removed",
                "store_errors",
                "events_dropped",
            ] {
                counter!(format!("cgwarden_{name}_total")).increment(0);
            }
        });
        metrics.lost(backend, 0);
        metrics
    }

    fn with(&self, record: impl FnOnce()) {
        with_local_recorder(&self.recorder, record);
    }

    pub fn hook(
        &self,
        source: &'static str,
        hook: &'static str,
        result: &'static str,
        took: Duration,
    ) {
        let labels = [("source", source), ("hook", hook), ("result", result)];
        self.with(|| {
            counter!("cgwarden_hook_requests_total", &labels).increment(1);
            histogram!("cgwarden_hook_duration_seconds", &labels).record(took);
        });
    }

    pub fn lost(&self, backend: &'static str, total: u64) {
        self.with(|| {
            counter!("cgwarden_observer_lost_events_total", "backend" => backend).absolute(total)
        });
    }

    pub fn writes(&self, WriteCounts { written, refused, denied, merged }: WriteCounts) {
        const ALL: &str = "cgwarden_observer_writes_total";
        const MERGED: &str = "cgwarden_observer_merged_writes_total";
        self.with(|| {
            describe_counter!(ALL, "Other processes' writes to watched cgroups.");
            describe_counter!(MERGED, "Those of them that the kernel merged into another event.");
            for (result, total) in [("written", written), ("refused", refused), ("denied", denied)]
            {
                counter!(ALL, "result" => result).absolute(total);
            }
            counter!(MERGED).absolute(merged);
        });
    }

    pub fn connected(&self, peer: &'static str, works: bool) {
        self.with(|| gauge!("cgwarden_connected", "peer" => peer).set(u8::from(works)));
    }

    pub fn report_written(&self, has_worked: bool) {
        let result = if has_worked { "written" } else { "failed" };
        self.with(|| counter!("cgwarden_node_reports_total", "result" => result).increment(1));
    }

    pub fn pod_events(&self, result: &'static str, count: u64) {
        self.with(|| counter!("cgwarden_pod_events_total", "result" => result).increment(count));
    }

    pub fn waits(&self, waits: Vec<(Arc<str>, Duration)>) {
        for (level, waited) in waits {
            self.with(|| {
                histogram!("cgwarden_level_wait_duration_seconds", "level" => level).record(waited)
            });
        }
    }

    pub fn reapplied(&self, count: u64) {
        if count == 0 {
            return;
        }
        self.with(|| counter!("cgwarden_reapplied_total").increment(count));
    }

    pub fn late_containers(&self, count: u64) {
        if count == 0 {
            return;
        }
        self.with(|| counter!("cgwarden_late_containers_total").increment(count));
    }

    pub fn store_error(&self) {
        self.with(|| counter!("cgwarden_store_errors_total").increment(1));
    }

    pub fn bound_reached(&self, bound: Bound) {
        self.with(|| {
            counter!("cgwarden_bound_reached_total", "bound" => bound.name()).increment(1)
        });
    }

    pub fn events_dropped(&self, total: u64) {
        self.with(|| counter!("cgwarden_events_dropped_total").absolute(total));
    }

    pub fn event(&self, event: &Event) {
        self.with(|| match &event.detail {
            Detail::Drift { file, action, writer, count, repair_time, .. } => {
                let writer = self.writer_label(writer.as_ref().map(|writer| writer.comm.as_str()));
                counter!("cgwarden_drift_total", "file" => file.clone(), "writer" => writer, "action" => *action).increment(*count);
                if let Some(took) = repair_time {
                    histogram!("cgwarden_repair_duration_seconds", "file" => file.clone()).record(*took);
                }
            }
            Detail::Collected { trigger } if event.name.container.is_some() => {
                counter!("cgwarden_gc_total", "trigger" => trigger.name()).increment(1);
            }
            Detail::Leftover { .. } => counter!("cgwarden_leftovers_removed_total").increment(1),
            _ => {}
        });
    }

    fn writer_label(&self, comm: Option<&str>) -> String {
        let Some(comm) = comm else { return "unknown".into() };
        let mut writers = self.writers.lock().unwrap_or_else(PoisonError::into_inner);
        if !USUAL_WRITERS.contains(&comm) && writers.len() < MAX_OTHER_WRITERS {
            writers.insert(comm.to_owned());
        }
        if USUAL_WRITERS.contains(&comm) || writers.contains(comm) {
            label(comm)
        } else {
            "other".into()
        }
    }

    /// Moves the histograms' samples into their buckets. Otherwise the samples pile up until the
    /// next scrape.
    pub fn tidy(&self) {
        self.recorder.handle().run_upkeep();
    }

    pub fn render(&self, snapshot: &ScrapeSnapshot) -> String {
        self.with(|| {
            counter!("cgwarden_log_lines_dropped_total").absolute(LOG_BUFFER.dropped_lines())
        });
        let for_this_scrape = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&for_this_scrape, || snapshot.record());
        let mut text = self.recorder.handle().render() + &for_this_scrape.handle().render();
        workloads::render(&mut text, &snapshot.stalls, &snapshot.counters);
        text
    }
}
