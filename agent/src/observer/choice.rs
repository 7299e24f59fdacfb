//! Decides how each feature of the observer sees its events, and keeps the reason.

use std::error::Error as _;

use cgwarden_bpf::{Error, Feature, Mechanism};
use cgwarden_model::fleet::ObserverReport;

/// What the operator has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Preference {
    /// For each feature, the first of fentry, kprobes and inotify that works
    Auto,
    /// Fail if a feature can use neither fentry nor kprobes
    Ebpf,
    /// Fail if a feature cannot use fentry
    Fentry,
    /// Fail if a feature cannot use kprobes
    Kprobe,
    /// Cannot name writers
    Inotify,
}

/// How one feature sees its events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub feature: Feature,
    /// This is `None` if the feature does without eBPF.
    pub mechanism: Option<Mechanism>,
    /// Why no better mechanism is used. This is `None` for the best one.
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    /// One of a few fixed words, for the metric's label.
    pub cause: &'static str,
    pub text: String,
}

impl Preference {
    /// Returns the mechanisms to try for a feature, in order.
    pub(super) fn mechanisms(self, feature: Feature) -> impl Iterator<Item = Mechanism> {
        feature.mechanisms().iter().copied().filter(move |mechanism| match self {
            Self::Auto | Self::Ebpf => true,
            Self::Fentry => *mechanism != Mechanism::Kprobe,
            Self::Kprobe => *mechanism != Mechanism::Fentry,
            Self::Inotify => false,
        })
    }

    /// Whether the agent may start with a feature that does without eBPF.
    pub fn allows_fallback(self) -> bool {
        matches!(self, Self::Auto | Self::Inotify)
    }
}

impl From<&Error> for Reason {
    fn from(error: &Error) -> Self {
        let cause = match error {
            Error::UnreadableBtf(_) | Error::MissingFromBtf(_) | Error::Btf(_) => "btf",
            Error::Attach { .. } => "attach",
            Error::FtraceOff => "ftrace",
            Error::NotRunning => "self_test",
            Error::Namespace(_)
            | Error::Load(_)
            | Error::Map(_)
            | Error::Log(_)
            | Error::Pin(..)
            | Error::PinDir(_)
            | Error::Unpinnable
            | Error::Incomplete(_) => "load",
        };
        let sources = std::iter::successors(error.source(), |source| (*source).source());
        let text = sources.fold(error.to_string(), |text, source| format!("{text}: {source}"));
        // The verifier's log has thousands of lines. Its verdict is the last before the statistics.
        let Some((failure, log)) = text.split_once("Verifier output:") else {
            return Self { cause, text };
        };
        let verdict = log.lines().take_while(|line| !line.starts_with("verification time")).last();
        Self { cause, text: format!("{failure}{}", verdict.unwrap_or_default()).trim_end().into() }
    }
}

impl Choice {
    /// Takes the first mechanism for which `attach` succeeds.
    pub(super) fn make(
        feature: Feature,
        preference: Preference,
        mut attach: impl FnMut(Mechanism) -> Result<(), Reason>,
    ) -> Self {
        let mut failures: Vec<(Mechanism, Reason)> = Vec::new();
        let mechanism = preference.mechanisms(feature).find(|mechanism| {
            attach(*mechanism).map_err(|reason| failures.push((*mechanism, reason))).is_ok()
        });
        let reason = match &failures[..] {
            [] if mechanism.as_ref() == feature.mechanisms().first() => None,
            [] => Some(Reason { cause: "flag", text: "--observer asks for it".into() }),
            [(_, first), .., (_, last)] if first == last => Some(first.clone()),
            [(_, first), ..] => {
                let describe =
                    |(tried, why): &(Mechanism, Reason)| format!("{}: {}", tried.name(), why.text);
                let texts: Vec<_> = failures.iter().map(describe).collect();
                Some(Reason { cause: first.cause, text: texts.join("; ") })
            }
        };
        Self { feature, mechanism, reason }
    }

    pub fn mechanism_name(&self) -> &'static str {
        match (self.mechanism, self.feature) {
            (Some(mechanism), _) => mechanism.name(),
            (None, Feature::Oom) => "kmsg",
            (None, Feature::Lifecycle | Feature::Writes) => "inotify",
        }
    }

    pub fn report(&self) -> ObserverReport {
        let reason = self.reason.as_ref().map(|reason| reason.text.as_str());
        ObserverReport::new(self.feature.name(), self.mechanism_name(), reason)
    }

    /// Returns a warning if the feature does without eBPF, and the operator has not asked for that.
    pub fn warning(&self) -> Option<String> {
        let reason = self.reason.as_ref()?;
        if self.mechanism.is_some() || reason.cause == "flag" {
            return None;
        }
        let consequence = match self.feature {
            Feature::Lifecycle => "the creation and removal of cgroups, so inotify is used",
            Feature::Writes => "writes, so inotify is used and writers are not named",
            Feature::Oom => "OOM kills, so the kernel's log is used",
        };
        Some(format!("eBPF is not available for {consequence}: {}", reason.text))
    }
}

/// Returns `ebpf` if writes are seen through eBPF, so that writers are named, and `inotify` otherwise.
pub fn backend_name(choices: &[Choice]) -> &'static str {
    let names_writers = |one: &Choice| one.feature == Feature::Writes && one.mechanism.is_some();
    if choices.iter().any(names_writers) { "ebpf" } else { "inotify" }
}

#[cfg(test)]
mod tests {
    use super::{Mechanism::*, *};

    fn choose(preference: Preference, working: &[Mechanism]) -> (&'static str, String) {
        let choice = Choice::make(Feature::Oom, preference, |mechanism| {
            let failure = Reason { cause: "attach", text: format!("no {}", mechanism.name()) };
            if working.contains(&mechanism) { Ok(()) } else { Err(failure) }
        });
        (choice.mechanism_name(), choice.reason.map(|reason| reason.text).unwrap_or_default())
    }

    #[test]
    fn the_first_mechanism_that_works_and_is_allowed_is_chosen() {
        let flag = "--observer asks for it";
        for (preference, working, mechanism, reason) in [
            (Preference::Auto, &[Fentry, Kprobe][..], "fentry", ""),
            (Preference::Auto, &[Kprobe], "kprobe", "fentry: no fentry"),
            (Preference::Auto, &[], "kmsg", "fentry: no fentry; kprobe: no kprobe"),
            (Preference::Fentry, &[Kprobe], "kmsg", "fentry: no fentry"),
            (Preference::Kprobe, &[Fentry, Kprobe], "kprobe", flag),
            (Preference::Inotify, &[Fentry, Kprobe], "kmsg", flag),
        ] {
            assert_eq!(choose(preference, working), (mechanism, reason.into()));
        }
    }
}
