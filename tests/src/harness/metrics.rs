//! Reads the agent's metrics. An absent series is never taken for zero.
//!
//! A selector has the form `name label="value"...`, where the name lacks the `cgwarden_` prefix.

use super::{agent::Agent, until_eq};

/// The public names. They include the metrics that have no series until something happens.
const CONTRACT: &str = include_str!("../../fixtures/contract.txt");

impl Agent {
    /// Returns the values of the series that match a selector. There may be none.
    ///
    /// It fails if the agent has no such metric, or if the metric has no such label.
    #[track_caller]
    pub fn series(&self, selector: &str) -> Vec<f64> {
        select(&self.http("/metrics").unwrap().1, selector)
    }

    /// Returns the sum of the matching series, and fails if there is none.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> i64 {
        let Some(sum) = sum(&self.series(selector)) else { panic!("no series matches {selector}") };
        sum
    }

    /// Waits until some series match, and their sum is `expected`.
    #[track_caller]
    pub fn expect_metric(&self, selector: &str, expected: i64) {
        until_eq(selector, &Some(expected), || sum(&self.series(selector)));
    }

    /// Checks that no series matches, as with a labelled counter that has never been incremented.
    #[track_caller]
    pub fn assert_no_series(&self, selector: &str) {
        let values = self.series(selector);
        assert!(values.is_empty(), "{selector} has series with the values {values:?}");
    }

    /// Waits until the agent tracks no pod and no container, and watches no cgroup.
    #[track_caller]
    pub fn expect_nothing_tracked(&self) {
        let names = ["pods", "containers", "watched_cgroups"];
        until_eq("pods, containers and watches", &[0; 3], || names.map(|name| self.metric(name)));
    }
}

#[expect(clippy::cast_possible_truncation, reason = "scenarios only ask for counts")]
fn sum(values: &[f64]) -> Option<i64> {
    if values.is_empty() { None } else { Some(values.iter().sum::<f64>() as i64) }
}

#[track_caller]
fn select(scrape: &str, selector: &str) -> Vec<f64> {
    let mut words = selector.split(' ');
    let name = format!("cgwarden_{}", words.next().unwrap());
    let labels: Vec<_> = words.collect();
    let lines: Vec<_> =
        scrape.lines().filter(|line| line.split(['{', ' ']).next() == Some(&name)).collect();
    let has = |line: &str, label: &str| {
        line.contains(&format!("{{{label}")) || line.contains(&format!(",{label}"))
    };

    let prefix = format!("metric {name}:");
    let declared = CONTRACT.lines().find_map(|line| line.strip_prefix(&prefix));
    assert!(declared.is_some() || !lines.is_empty(), "the agent has no metric called {name}");
    for label in &labels {
        let Some((key, _)) = label.split_once("=\"").filter(|(_, rest)| rest.ends_with('"')) else {
            panic!("{label} is not of the form label=\"value\"")
        };
        let is_declared = declared.is_some_and(|keys| keys.split_whitespace().any(|k| k == key));
        let is_scraped = lines.iter().any(|line| has(line, &format!("{key}=")));
        assert!(is_declared || is_scraped, "{name} has no label called {key}");
    }

    let matching = lines.iter().filter(|line| labels.iter().all(|label| has(line, label)));
    matching.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRAPE: &str = "cgwarden_pods 0\n\
                          cgwarden_gc_total{trigger=\"hook\"} 2\n\
                          cgwarden_gc_total{trigger=\"kernel\"} 3\n";

    #[test]
    fn an_absent_series_differs_from_zero() {
        let value = |selector| sum(&select(SCRAPE, selector));
        assert_eq!(value("pods"), Some(0));
        assert_eq!(value("gc_total"), Some(5));
        assert_eq!(value("gc_total trigger=\"hook\""), Some(2));
        assert_eq!(value("gc_total trigger=\"sweep\""), None);
        assert_eq!(value("drift_total writer=\"tuner\""), None);
    }

    #[test]
    #[should_panic(expected = "no metric called cgwarden_drifts_total")]
    fn a_misspelt_metric_fails() {
        select(SCRAPE, "drifts_total");
    }

    #[test]
    #[should_panic(expected = "no label called write")]
    fn a_misspelt_label_fails() {
        select(SCRAPE, "drift_total write=\"tuner\"");
    }
}
