//! The series of each pod and container: stalls, throttling, bursts and peak memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::{Display, Write},
    time::Duration,
};

use cgwarden_model::identity::Name;

use super::label::label;

/// The namespace, the pod and the container. The container is empty for the pod's own cgroup.
type Labels = [String; 3];

fn labels(name: &Name) -> Labels {
    [&name.namespace, &name.pod, &name.container].map(|part| part.clone().unwrap_or_default())
}

/// Stalls by name, so that a count outlasts a restart of its container.
#[derive(Clone, Debug, Default)]
pub struct StallSeries(BTreeMap<Labels, u64>);

impl StallSeries {
    pub fn start(&mut self, name: &Name) {
        self.0.entry(labels(name)).or_default();
    }

    pub fn count(&mut self, name: &Name) {
        *self.0.entry(labels(name)).or_default() += 1;
    }

    /// Keeps only the series of these containers and of their pods.
    pub fn keep_for<Names: Iterator<Item = Name>>(&mut self, containers: impl FnOnce() -> Names) {
        if !self.0.is_empty() {
            let both = |name: Name| [labels(&name), labels(&Name { container: None, ..name })];
            let kept: BTreeSet<_> = containers().flat_map(both).collect();
            self.0.retain(|labels, _| kept.contains(labels));
        }
    }
}

/// What the kernel counts for one cgroup. A count is `None` where it does not apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub periods: Option<u64>,
    pub throttled_periods: Option<u64>,
    pub throttled: Option<Duration>,
    pub bursts: Option<u64>,
    pub peak_memory: Option<u64>,
}

/// The counters by name. A later cgroup replaces an earlier one of the same name.
#[derive(Debug, Default)]
pub struct CounterSeries(BTreeMap<Labels, Counters>);

impl CounterSeries {
    pub fn set(&mut self, name: &Name, counters: Counters) {
        self.0.insert(labels(name), counters);
    }
}

/// Appends the series as text. A node can have 100,000 of them, for which the exporter would need
/// several times the memory.
pub(super) fn render(text: &mut String, stalls: &StallSeries, counters: &CounterSeries) {
    let each = |pick: fn(&Counters) -> Option<u64>| {
        counters.0.iter().filter_map(move |(labels, counters)| Some((labels, pick(counters)?)))
    };
    let throttled = (counters.0.iter())
        .filter_map(|(labels, counters)| Some((labels, counters.throttled?.as_secs_f64())));
    family(text, "stalls_total", "Stalls at memory.high.", stalls.0.iter());
    family(
        text,
        "cpu_periods_total",
        "CPU periods in which there was work.",
        each(|one| one.periods),
    );
    family(
        text,
        "cpu_throttled_periods_total",
        "CPU periods in which the quota ran out.",
        each(|one| one.throttled_periods),
    );
    family(text, "cpu_throttled_seconds_total", "Time that work waited for quota.", throttled);
    family(
        text,
        "cpu_bursts_total",
        "CPU periods in which burst was used.",
        each(|one| one.bursts),
    );
    family(
        text,
        "memory_peak_bytes",
        "The most memory that was held.",
        each(|one| one.peak_memory),
    );
}

fn family<'a>(
    text: &mut String,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (&'a Labels, impl Display)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    // Writing to a string cannot fail.
    for (index, (labels, value)) in series.enumerate() {
        if index == 0 {
            let _ = writeln!(text, "# HELP cgwarden_{name} {help}\n# TYPE cgwarden_{name} {kind}");
        }
        let quoted = |value: &String| label(value).replace('"', "\\\"");
        let [namespace, pod, container] = labels.each_ref().map(quoted);
        let _ = writeln!(
            text,
            "cgwarden_{name}{{namespace=\"{namespace}\",pod=\"{pod}\",container=\"{container}\"}} {value}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_end_its_label_or_its_line() {
        let (mut stalls, mut text) = (StallSeries::default(), String::new());
        stalls.count(&Name { pod: Some("a\"} 9\n\\".into()), ..Name::default() });
        render(&mut text, &stalls, &CounterSeries::default());
        assert_eq!(
            text.lines().skip(2).collect::<Vec<_>>(),
            [r#"cgwarden_stalls_total{namespace="",pod="a\"} 9\\n\\",container=""} 1"#]
        );
    }
}
