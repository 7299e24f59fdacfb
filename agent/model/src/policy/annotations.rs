//! The annotations through which a pod requests settings. Pod owners are not trusted.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Rule, annotation_json::ignored, koordinator::Intent, parse::rules_for};
use crate::setting::{File, Invalid, Key, State, quote};

const PREFIX: &str = "set.cgwarden.io/";
const SKIP: &str = "podtransitionrule.kusionstack.io/skip-rule-conditions";
const MAX_COUNT: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// The annotations of a pod that the agent understands, parsed.
///
/// No other annotation is kept, because `kubectl apply` copies the whole spec into one, including
/// any secrets in the environment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    kept: BTreeMap<String, String>,
    rules: Vec<AnnotationRule>,
    pub(super) koordinator: Intent,
    /// The names of the transition rules that the pod skips.
    pub skipped_rules: Vec<String>,
    problems: Vec<String>,
}

/// The rule that a `set.cgwarden.io` annotation makes for one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
struct AnnotationRule {
    /// The container that the annotation names, or `None` for every container.
    container: Option<String>,
    key: Key,
    rule: Rule,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Skip {
    #[serde(default)]
    skip_rules: Vec<String>,
}

impl Annotations {
    /// Picks out and parses the relevant annotations from all of a pod's annotations.
    pub fn pick(all: &BTreeMap<String, String>) -> Self {
        let mut picked = Self::default();
        let relevant = all
            .iter()
            .filter(|(name, _)| name.starts_with(PREFIX) || *name == SKIP || Intent::reads(name));
        for (name, text) in relevant {
            if picked.kept.len() == MAX_COUNT || name.len() + text.len() > MAX_VALUE_BYTES {
                picked.problems.push(format!(
                    "annotations from {} on are ignored: the limits are {MAX_COUNT}, of 16 KiB each",
                    quote(name)
                ));
                break;
            }
            picked.kept.insert(name.clone(), text.clone());
            match name.strip_prefix(PREFIX).map(|target| parse_rules(target, text)) {
                Some(Ok(rules)) => picked.rules.extend(rules),
                Some(Err(why)) => picked.problems.push(ignored(name, why)),
                None if name == SKIP => match serde_json::from_str(text) {
                    Ok(Skip { skip_rules }) => picked.skipped_rules = skip_rules,
                    Err(why) => picked.problems.push(ignored(name, why)),
                },
                None => picked.koordinator.read(name, text),
            }
        }
        picked
    }

    /// Returns the annotations that were kept. [`Self::pick`] rebuilds everything else from them.
    pub fn kept(&self) -> &BTreeMap<String, String> {
        &self.kept
    }

    /// Returns a warning for each annotation that is ignored.
    pub fn problems(&self, with_koordinator: bool) -> impl Iterator<Item = &String> {
        let koordinator = if with_koordinator { &self.koordinator.problems[..] } else { &[] };
        self.problems.iter().chain(koordinator)
    }

    /// Returns the rules for one container. An annotation that names the container overrides one
    /// that does not.
    pub fn rules(&self, container: &str) -> BTreeMap<Key, Rule> {
        let named =
            |name| self.rules.iter().filter(move |entry| entry.container.as_deref() == name);
        let rules = named(None).chain(named(Some(container)));
        rules.map(|entry| (entry.key.clone(), entry.rule.clone())).collect()
    }
}

/// Parses one annotation. `target` is `FILE` or `FILE.CONTAINER`. If it can be read both ways, it
/// is taken as a file.
fn parse_rules(target: &str, text: &str) -> Result<Vec<AnnotationRule>, Invalid> {
    let for_one = || {
        let (file, container) = target.rsplit_once('.')?;
        Some((File::unified(file).ok()?, Some(container.to_owned())))
    };
    let (file, container) =
        File::unified(target).map(|file| (file, None)).or_else(|why| for_one().ok_or(why))?;
    let rules = rules_for(file, text, false)
        .unwrap_or_else(|why| vec![(file.into(), Rule::Impossible(State::Refused.because(why.0)))]);
    let capped = |(key, rule)| AnnotationRule {
        container: container.clone(),
        key,
        rule: Rule::Capped(Box::new(rule)),
    };
    Ok(rules.into_iter().map(capped).collect())
}

#[cfg(any(test, feature = "examples"))]
impl Annotations {
    /// Builds annotations from names and values, for tests.
    pub fn example(pairs: &[(&str, &str)]) -> Self {
        Self::pick(&pairs.iter().map(|(name, text)| ((*name).into(), (*text).into())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_annotations_that_mean_something_are_stored() {
        let annotations = Annotations::example(&[
            ("kubectl.kubernetes.io/last-applied-configuration", "PASSWORD=hunter2"),
            ("set.cgwarden.io/memory.high", "1Gi"),
        ]);
        let stored = serde_json::to_string(annotations.kept()).unwrap();
        assert_eq!(stored, r#"{"set.cgwarden.io/memory.high":"1Gi"}"#);
        assert_eq!(Annotations::pick(&serde_json::from_str(&stored).unwrap()), annotations);
    }

    #[test]
    fn a_container_s_own_annotation_wins_and_a_file_s_name_is_not_a_container_s() {
        let annotations = Annotations::example(&[
            ("set.cgwarden.io/pids.max", "10"),
            ("set.cgwarden.io/pids.max.burst", "20"),
            ("set.cgwarden.io/cpu.max.burst", "1000"),
        ]);
        let (app, burst) = (annotations.rules("app"), annotations.rules("burst"));
        assert_eq!(
            burst.keys().map(|key| key.file).collect::<Vec<_>>(),
            [File::CpuBurst, File::PidsMax]
        );
        assert_ne!(app[&File::PidsMax.into()], burst[&File::PidsMax.into()]);
    }

    #[test]
    fn an_unknown_file_or_an_oversized_value_is_named() {
        let long = "9".repeat(20_000);
        for (name, text, cause) in [
            ("set.cgwarden.io/memory.hihg", "1Gi", "did you mean memory.high"),
            ("set.cgwarden.io/cgroup.kill", "1", "controls the cgroup itself"),
            ("set.cgwarden.io/pids.max", &long, "16 KiB"),
        ] {
            let annotations = Annotations::example(&[(name, text)]);
            assert!(annotations.rules("app").is_empty());
            assert!(annotations.problems(false).any(|problem| problem.contains(cause)), "{name}");
        }
    }
}
