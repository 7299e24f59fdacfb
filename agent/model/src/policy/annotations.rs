//! The annotations through which a pod asks for settings. Pod owners are not trusted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Rule, koordinator::Intent, parse::rules_for};
use crate::setting::{File, Invalid, Key, State, quote};

const PREFIX: &str = "set.cgwarden.io/";
const SKIP: &str = "podtransitionrule.kusionstack.io/skip-rule-conditions";
const MAX_COUNT: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// The few annotations that mean something here. No other is kept, because `kubectl apply` copies
/// the whole spec, environment included, into one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, String>", into = "BTreeMap<String, String>")]
pub struct Annotations {
    kept: BTreeMap<String, String>,
    wishes: Vec<Wish>,
    pub(super) koordinator: Intent,
    /// The names of the transition rules that the pod passes unchecked.
    pub skipped_rules: Vec<String>,
    problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Wish {
    /// `None` for every container.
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
    pub fn pick(all: &BTreeMap<String, String>) -> Self {
        let mut picked = Self::default();
        let meant = all
            .iter()
            .filter(|(name, _)| name.starts_with(PREFIX) || *name == SKIP || Intent::reads(name));
        for (name, text) in meant {
            if picked.kept.len() == MAX_COUNT || name.len() + text.len() > MAX_VALUE_BYTES {
                picked.problems.push(format!(
                    "annotations from {} on are ignored: the limits are {MAX_COUNT}, of 16 KiB each",
                    quote(name)
                ));
                break;
            }
            picked.kept.insert(name.clone(), text.clone());
            match name.strip_prefix(PREFIX).map(|target| wishes(target, text)) {
                Some(Ok(wishes)) => picked.wishes.extend(wishes),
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

    /// Why some of them are ignored.
    pub fn problems(&self, with_koordinator: bool) -> impl Iterator<Item = &String> {
        let theirs = self.koordinator.problems.iter().filter(move |_| with_koordinator);
        self.problems.iter().chain(theirs)
    }

    /// What is asked for one container. An annotation that names it wins over one that does not.
    pub fn rules(&self, container: &str) -> BTreeMap<Key, Rule> {
        let named = |name| self.wishes.iter().filter(move |wish| wish.container.as_deref() == name);
        let wishes = named(None).chain(named(Some(container)));
        wishes.map(|wish| (wish.key.clone(), wish.rule.clone())).collect()
    }
}

pub(super) fn ignored(name: &str, why: impl std::fmt::Display) -> String {
    format!("the annotation {} is ignored: {why}", quote(name))
}

/// `target` is `FILE` or `FILE.CONTAINER`. If it reads as both, it is the file.
fn wishes(target: &str, text: &str) -> Result<Vec<Wish>, Invalid> {
    let for_one = || {
        let (file, container) = target.rsplit_once('.')?;
        Some((File::unified(file).ok()?, Some(container.to_owned())))
    };
    let (file, container) =
        File::unified(target).map(|file| (file, None)).or_else(|why| for_one().ok_or(why))?;
    let rules = rules_for(file, text, false)
        .unwrap_or_else(|why| vec![(file.into(), Rule::Impossible(State::Refused.because(why.0)))]);
    let wish = |(key, rule)| Wish {
        container: container.clone(),
        key,
        rule: Rule::Capped(Box::new(rule)),
    };
    Ok(rules.into_iter().map(wish).collect())
}

impl From<BTreeMap<String, String>> for Annotations {
    fn from(all: BTreeMap<String, String>) -> Self {
        Self::pick(&all)
    }
}

impl From<Annotations> for BTreeMap<String, String> {
    fn from(annotations: Annotations) -> Self {
        annotations.kept
    }
}

#[cfg(any(test, feature = "examples"))]
impl Annotations {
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
        let stored = serde_json::to_string(&annotations).unwrap();
        assert_eq!(stored, r#"{"set.cgwarden.io/memory.high":"1Gi"}"#);
        assert_eq!(serde_json::from_str::<Annotations>(&stored).unwrap(), annotations);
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
