//! The values that the runtime asked for, kept apart from the agent's own edits that it hands back.

use std::collections::BTreeSet;

use cgwarden_model::setting::{File, Key, Limit, Refusals, Resources, Settings, Units, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeValues {
    /// The values that kubelet asked for. They are the runtime's claims.
    pub requested: Settings,
    /// The parts of the last request that could not be used, each with the reason.
    pub refusals: Refusals,
    /// The values that the agent's replies put in place of the requested ones. The runtime keeps
    /// them, and writes them again in every update.
    pub replied: Settings,
    /// The sum of memory and swap that a reply put in CRI's field, or 0 if no reply changed it.
    pub replied_swap_total: i64,
    /// The OOM score adjustment that the container was created with.
    pub oom_score_adj: Option<i64>,
    /// The values of earlier replies. The runtime still has them if it did not take the last reply.
    pub previously_replied: Settings,
    /// This is only set for a container whose creation the agent missed.
    pub unconfirmed: Option<Unconfirmed>,
    /// Whether the proxy does not cover the container, so that no hook reports its updates while
    /// NRI is disconnected.
    pub bypasses_proxy: bool,
    /// Whether the create reply gave the container an environment, annotations or an OOM score.
    pub has_additions: bool,
}

/// The requested values that may really be the agent's own edits, from before its stored state
/// was lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unconfirmed {
    pub keys: BTreeSet<Key>,
    /// What the container was created from, if the runtime has kept that.
    pub created: Option<Settings>,
}

/// What kubelet asked for, where the runtime now shows something else.
pub struct Original {
    pub key: Key,
    value: Option<Value>,
    /// This is false if a resize may have changed the value since.
    pub is_certain: bool,
}

impl Unconfirmed {
    /// Returns the original values that can be found. `declared` holds the values that kubelet
    /// derives from the Pod spec, and `shown` those that the runtime has now.
    pub fn originals(&self, declared: Option<&Settings>, shown: &Settings) -> Vec<Original> {
        let has_no_quota = |values: &Settings| {
            let given = values.get(&File::CpuMax.into()).and_then(Value::bandwidth);
            given.is_none_or(|given| given.rate() == Limit::Max)
        };
        let original = |key: &Key| {
            let mut created = self.created.as_ref().map(|created| created.get(key));
            // Kubelet can be set to give no quota, whatever the spec says.
            let is_unlimited = key.file == File::CpuMax
                && has_no_quota(self.created.as_ref().unwrap_or(shown))
                && declared.is_none_or(|declared| declared.get(key) != shown.get(key));
            if is_unlimited {
                created.get_or_insert(shown.get(key));
            }
            let is_resized = key.file.is_resized_by_kubelet() && !is_unlimited;
            let (value, is_certain) = match declared {
                Some(declared) if is_resized => (declared.get(key), true),
                _ => (created?, !is_resized),
            };
            Some(Original { key: key.clone(), value: value.cloned(), is_certain })
        };
        self.keys.iter().filter_map(original).collect()
    }
}

impl RuntimeValues {
    /// Returns the values of a container whose creation the agent missed.
    pub fn found_running() -> Self {
        let keys = [File::CpuWeight, File::CpuMax, File::MemoryMax].map(Key::from).into();
        Self { unconfirmed: Some(Unconfirmed { keys, created: None }), ..Self::default() }
    }

    /// Returns the settings for which the runtime has stored a value from a reply.
    pub fn edited_keys(&self) -> impl Iterator<Item = &Key> {
        let is_ours = |(key, value): &(&Key, &Value)| {
            self.requested.contains_key(key) || **value != key.default_value()
        };
        self.replied.iter().filter(is_ours).map(|(key, _)| key)
    }

    pub fn is_unconfirmed(&self, key: &Key) -> bool {
        self.unconfirmed.as_ref().is_some_and(|unconfirmed| unconfirmed.keys.contains(key))
    }

    /// Makes the original value the requested one again, and treats the value that the runtime
    /// showed as a reply.
    pub fn restore_original(&mut self, Original { key, value, .. }: &Original) {
        self.unconfirmed.iter_mut().for_each(|unconfirmed| _ = unconfirmed.keys.remove(key));
        let shown = match value {
            Some(value) => self.requested.insert(key.clone(), value.clone()),
            None => self.requested.remove(key),
        };
        if let Some(shown) = shown
            && !self.replied.contains_key(key)
        {
            self.note_reply(key, shown);
        }
    }

    /// Notes the value that a reply has in place of the requested one.
    pub fn note_reply(&mut self, key: &Key, sent: Value) {
        let before = if self.requested.get(key) == Some(&sent) {
            self.replied.remove(key)
        } else {
            self.replied.insert(key.clone(), sent)
        };
        self.previously_replied.extend(
            before
                .filter(|before| self.replied.get(key) != Some(before))
                .map(|before| (key.clone(), before)),
        );
    }

    /// Merges the resources that the runtime has stored. `created` adds what they leave out: huge
    /// pages that the runtime ignores, and unified values that the agent's edits hide.
    pub fn refresh(&mut self, stored: &Resources, created: Option<&Resources>) {
        let stored = without_hidden_swap(stored);
        if let Some(created) = created {
            let (hugepages, unified) = (created.hugepages.clone(), created.unified.clone());
            for (key, value) in
                (Resources { hugepages, unified, ..Resources::default() }).settings(None).0
            {
                self.requested.entry(key).or_insert(value);
            }
            if let Some(unconfirmed) =
                self.unconfirmed.as_mut().filter(|unconfirmed| unconfirmed.created.is_none())
            {
                let (created, now) = (created.settings(None).0, stored.settings(None).0);
                // Kubelet can move a cpuset at any time, and applying a cpuset twice does no harm.
                let differs = |key: &&Key| {
                    created.get(key) != now.get(key) && !matches!(key.file, File::Cpus | File::Mems)
                };
                let is_unified = |key: &&Key| stored.unified.contains_key(&key.file.to_string());
                // The other keys stay unconfirmed even if they look unchanged: after a resize to
                // twice the limit, a reply of 50% equals the original value.
                unconfirmed.keys.extend(now.keys().filter(differs).filter(is_unified).cloned());
                unconfirmed.created = Some(created);
            }
        }
        // Once the runtime shows the last reply, it cannot have an earlier one any more.
        let shown = stored.settings(None).0;
        self.previously_replied.retain(|key, _| {
            !shown.get(key).is_some_and(|value| self.replied.get(key) == Some(value))
        });
        let (before, earlier_replies) = (self.requested.clone(), self.previously_replied.clone());
        let last_replies = self.replied.clone();
        self.absorb(&stored);
        for (key, earlier_reply) in earlier_replies {
            if self.requested.get(&key) == Some(&earlier_reply) {
                match before.get(&key) {
                    Some(requested) => self.requested.insert(key.clone(), requested.clone()),
                    None => self.requested.remove(&key),
                };
                self.replied.extend(last_replies.get(&key).map(|last| (key.clone(), last.clone())));
                self.previously_replied.insert(key, earlier_reply);
            }
        }
        // Nor can it once it shows kubelet's own value.
        self.previously_replied.retain(|key, _| {
            !shown.get(key).is_some_and(|value| self.requested.get(key) == Some(value))
        });
        self.oom_score_adj = Some(stored.oom_score_adj);
    }

    /// Merges what has changed in the stored resources since they were `last_shown`, and any setting
    /// that is not known yet. This is for a runtime whose stored values can be out of date.
    pub fn refresh_changed(&mut self, stored: &Resources, last_shown: &mut Settings) {
        for (key, value) in stored_settings(stored) {
            let is_news = match last_shown.insert(key.clone(), value.clone()) {
                Some(before) => before != value && !self.is_echo(&key, &value),
                None => !self.requested.contains_key(&key) && !self.replied.contains_key(&key),
            };
            if is_news {
                self.merge_requested([(key, value)]);
            }
        }
    }

    /// Takes a value of the Pod spec for kubelet's if it equals a reply. The runtime's values cannot
    /// show such a resize, so call this if its hook may have been missed.
    pub fn follow_spec(&mut self, declared: &Settings) {
        for (key, value) in declared {
            if [&self.replied, &self.previously_replied]
                .iter()
                .any(|all| all.get(key) == Some(value))
            {
                self.merge_requested([(key.clone(), value.clone())]);
                self.previously_replied.retain(|other, earlier| other != key || earlier != value);
            }
        }
    }

    /// Merges an update. A value that the Pod spec has is kubelet's, even if a reply had it too.
    pub fn update(&mut self, request: &Resources, declared: Option<&Settings>) {
        self.absorb(request);
        // Only the proxy repeats a reply's unified values. Kubelet works its own out each time.
        if self.bypasses_proxy {
            let unified = Resources { unified: request.unified.clone(), ..Resources::default() };
            self.merge_requested(unified.settings(None).0);
        }
        if let Some(declared) = declared {
            let given = request.settings(None).0.into_iter();
            self.merge_requested(given.filter(|(key, value)| declared.get(key) == Some(value)));
        }
    }

    /// Merges a request. A setting keeps its requested value if the request leaves it out or only
    /// echoes a reply, so a percentage never compounds. Without a swap field, the amount of swap
    /// stays the same too.
    pub fn absorb(&mut self, request: &Resources) {
        let mut request = request.clone();
        if request.memory_and_swap == self.replied_swap_total {
            request.memory_and_swap = 0;
        }
        // Echoed unified keys are dropped first, because each would hide the typed field of the same setting.
        request.unified.retain(|name, text| {
            let parsed = File::unified(name).and_then(|file| file.parse(text, Units::Kernel));
            !parsed.is_ok_and(|pairs| pairs.iter().all(|(key, value)| self.is_echo(key, value)))
        });
        let known_memory = self.requested.get(&File::MemoryMax.into()).and_then(Value::limit);
        let (mut given, refusals) = request.settings(known_memory);
        given.retain(|key, value| !self.is_echo(key, value));
        self.merge_requested(given);
        self.refusals = refusals;
    }

    pub fn merge_requested(&mut self, values: impl IntoIterator<Item = (Key, Value)>) {
        for (key, value) in values {
            let whole = self.requested.get(&key).map_or_else(|| value.clone(), |old| value.or(old));
            // Kubelet's new value replaces the last reply in the runtime, unless the update fails.
            if self.requested.insert(key.clone(), whole.clone()).is_some_and(|old| old != whole)
                && let Some(reply) = self.replied.remove(&key).filter(|reply| *reply != whole)
            {
                self.previously_replied.insert(key, reply);
            }
        }
    }

    /// Returns the refusals of names that are not settings at all.
    pub fn stray_refusals(&self) -> impl Iterator<Item = (&String, &String)> {
        self.refusals.iter().filter(|(name, _)| File::unified(name).is_err())
    }

    fn is_echo(&self, key: &Key, value: &Value) -> bool {
        self.replied.get(key) == Some(value)
    }
}

/// A unified value for swap overrides the sum of memory and swap.
fn without_hidden_swap(stored: &Resources) -> Resources {
    let mut stored = stored.clone();
    if stored.unified.contains_key(&File::SwapMax.to_string()) {
        stored.memory_and_swap = 0;
    }
    stored
}

fn stored_settings(stored: &Resources) -> Settings {
    without_hidden_swap(stored).settings(None).0
}

#[cfg(test)]
mod tests {
    use super::*;

    const MI: i64 = 1 << 20;

    fn claimed(runtime: &RuntimeValues, file: File) -> Value {
        runtime.requested[&file.into()].clone()
    }

    #[test]
    fn an_earlier_reply_is_an_echo_only_until_the_runtime_shows_the_last_one() {
        let limited = |mebibytes: i64| Resources { memory: mebibytes * MI, ..Resources::default() };
        let mut runtime = RuntimeValues::default();
        for (requested, replied) in [(80, 40), (120, 60)] {
            runtime.absorb(&limited(requested));
            runtime.note_reply(&File::MemoryMax.into(), Value::number(replied << 20));
        }
        for (stored, requested) in [(40, 120), (60, 120), (40, 40)] {
            runtime.refresh(&limited(stored), None);
            assert_eq!(claimed(&runtime, File::MemoryMax), Value::number(requested << 20));
        }
    }

    #[test]
    fn without_the_proxy_a_unified_value_is_kubelets_even_if_a_reply_had_it() {
        let (key, unified) =
            (File::SwapMax.into(), [("memory.swap.max".into(), "0".into())].into());
        let request = Resources { unified, ..Resources::default() };
        for (bypasses_proxy, requested) in [(true, Some(&Value::number(0))), (false, None)] {
            let mut runtime = RuntimeValues { bypasses_proxy, ..RuntimeValues::default() };
            runtime.note_reply(&key, Value::number(0));
            runtime.update(&request, None);
            assert_eq!(runtime.requested.get(&key), requested);
        }
    }

    #[test]
    fn zeros_in_an_update_mean_unchanged() {
        let mut runtime = RuntimeValues::default();
        runtime.absorb(&Resources {
            cpu_quota: 100_000,
            cpu_period: 100_000,
            memory: 64 * MI,
            ..Resources::default()
        });
        let before = runtime.requested.clone();
        runtime.absorb(&Resources {
            cpus: "2-3".into(),
            cpu_period: 100_000,
            ..Resources::default()
        });
        assert_eq!(
            runtime.requested.remove(&File::Cpus.into()),
            Some(Value::Ids("2-3".parse().unwrap()))
        );
        assert_eq!(runtime.requested, before);
    }

    #[test]
    fn swap_stays_the_same_amount_when_a_resize_gives_none() {
        let mut runtime = RuntimeValues::default();
        runtime.absorb(&Resources {
            memory: 256 * MI,
            memory_and_swap: 384 * MI,
            ..Resources::default()
        });
        for memory in [320 * MI, 512 * MI] {
            runtime.absorb(&Resources { memory, ..Resources::default() });
            assert_eq!(claimed(&runtime, File::SwapMax), Value::number(128 << 20));
            assert!(runtime.refusals.is_empty());
        }
    }

    #[test]
    fn a_total_that_is_resent_shrinks_swap_and_is_then_refused() {
        let mut runtime = RuntimeValues::default();
        runtime.absorb(&Resources {
            memory: 320 * MI,
            memory_and_swap: 384 * MI,
            ..Resources::default()
        });
        assert_eq!(claimed(&runtime, File::SwapMax), Value::number(64 << 20));
        runtime.absorb(&Resources {
            memory: 512 * MI,
            memory_and_swap: 384 * MI,
            ..Resources::default()
        });
        assert_eq!(claimed(&runtime, File::MemoryMax), Value::number(512 << 20));
        assert!(runtime.refusals["memory.swap.max"].contains("below the memory limit"));
    }
}
