//! What the runtime asked for, kept apart from our own edits that it hands back.

use std::collections::BTreeSet;

use cgwarden_model::setting::{File, Key, Limit, Refusals, Resources, Settings, Units, Value};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runtime {
    /// What kubelet asked for.
    pub claims: Settings,
    /// The parts of its last request that could not be used.
    pub refusals: Refusals,
    /// What our replies put in its place. The runtime keeps these, and writes them in every update.
    pub carried: Settings,
    /// The same for CRI's sum of memory and swap; 0 if no reply changed it.
    pub carried_swap_total: i64,
    /// What the container was created with.
    pub oom_score_adj: Option<i64>,
    /// What `carried` held before. The runtime still has these if it did not take our last reply.
    #[serde(skip_serializing_if = "Settings::is_empty")]
    pub superseded: Settings,
    /// Only for a container whose creation was missed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
    /// Whether its updates go unannounced while NRI is away.
    pub bypasses_proxy: bool,
    /// Whether our create reply gave it an environment, annotations or an OOM score.
    pub has_additions: bool,
}

/// Which of the runtime's values may be edits of ours, from before the stored state was lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    pub keys: BTreeSet<Key>,
    /// What the container was created from, if the runtime has kept that.
    created: Option<Settings>,
}

/// What kubelet asked for, where the runtime now shows something else.
pub struct Original {
    pub key: Key,
    value: Option<Value>,
    /// False if a resize may have changed it since.
    pub is_certain: bool,
}

impl Doubt {
    /// Those that are known. `declared` is what the Pod spec comes to.
    pub fn originals(&self, declared: Option<&Settings>) -> Vec<Original> {
        let original = |key: &Key| {
            let created = self.created.as_ref().map(|created| created.get(key));
            // Kubelet can be set to give no quota, whatever the spec says.
            let is_unlimited = created
                .flatten()
                .and_then(Value::bandwidth)
                .is_some_and(|given| given.rate() == Limit::Max);
            let is_resized = key.file.is_resized_by_kubelet() && !is_unlimited;
            let (value, is_certain) = match declared.filter(|_| is_resized) {
                Some(declared) => (declared.get(key), true),
                None => (created?, !is_resized),
            };
            Some(Original { key: key.clone(), value: value.cloned(), is_certain })
        };
        self.keys.iter().filter_map(original).collect()
    }
}

impl Runtime {
    /// For a container whose creation was missed.
    pub fn late() -> Self {
        let keys = [File::CpuWeight, File::CpuMax, File::MemoryMax].map(Key::from).into();
        Self { doubt: Some(Doubt { keys, created: None }), ..Self::default() }
    }

    /// The settings for which the runtime has stored a value of ours.
    pub fn edited(&self) -> impl Iterator<Item = &Key> {
        let is_ours = |(key, value): &(&Key, &Value)| {
            self.claims.contains_key(key) || **value != key.default_value()
        };
        self.carried.iter().filter(is_ours).map(|(key, _)| key)
    }

    pub fn doubts(&self, key: &Key) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.keys.contains(key))
    }

    /// Takes the value that the runtime shows for an edit of ours.
    pub fn settle(&mut self, Original { key, value, .. }: &Original) {
        self.doubt.iter_mut().for_each(|doubt| _ = doubt.keys.remove(key));
        let shown = match value {
            Some(value) => self.claims.insert(key.clone(), value.clone()),
            None => self.claims.remove(key),
        };
        if let Some(shown) = shown.filter(|_| !self.carried.contains_key(key)) {
            self.carry(key, shown);
        }
    }

    /// Notes what a reply has in place of the request's value.
    pub fn carry(&mut self, key: &Key, sent: Value) {
        let before = if self.claims.get(key) == Some(&sent) {
            self.carried.remove(key)
        } else {
            self.carried.insert(key.clone(), sent)
        };
        self.superseded.extend(
            before
                .filter(|before| self.carried.get(key) != Some(before))
                .map(|before| (key.clone(), before)),
        );
    }

    /// Takes in what the runtime has stored. `created` adds what that leaves out: huge pages that
    /// the runtime ignores, and unified values that our edits hide.
    pub fn refresh(&mut self, stored: &Resources, created: Option<&Resources>) {
        let mut stored = stored.clone();
        if stored.unified.contains_key(&File::SwapMax.to_string()) {
            stored.memory_and_swap = 0;
        }
        if let Some(created) = created {
            let (hugepages, unified) = (created.hugepages.clone(), created.unified.clone());
            for (key, value) in
                (Resources { hugepages, unified, ..Resources::default() }).settings(None).0
            {
                self.claims.entry(key).or_insert(value);
            }
            if let Some(doubt) = self.doubt.as_mut().filter(|doubt| doubt.created.is_none()) {
                let (created, now) = (created.settings(None).0, stored.settings(None).0);
                // Kubelet moves cpusets at will, and applying ours twice does no harm.
                let differs = |key: &&Key| {
                    created.get(key) != now.get(key) && !matches!(key.file, File::Cpus | File::Mems)
                };
                let is_unified = |key: &&Key| stored.unified.contains_key(&key.file.to_string());
                // The others stay in doubt even if unchanged: our half of a doubled limit is the original.
                doubt.keys.extend(now.keys().filter(differs).filter(is_unified).cloned());
                doubt.created = Some(created);
            }
        }
        let before = self.claims.clone();
        self.absorb(&stored);
        for (key, _) in self
            .superseded
            .iter()
            .filter(|(key, old)| self.claims.get(key) == Some(old))
            .collect::<Vec<_>>()
        {
            match before.get(key) {
                Some(claim) => self.claims.insert(key.clone(), claim.clone()),
                None => self.claims.remove(key),
            };
        }
        self.oom_score_adj = Some(stored.oom_score_adj);
    }

    /// Takes in an update. A value that the Pod spec has is kubelet's, even if we replied the same.
    pub fn update(&mut self, request: &Resources, declared: Option<&Settings>) {
        self.absorb(request);
        if let Some(declared) = declared {
            let given = request.settings(None).0.into_iter();
            self.claim(given.filter(|(key, value)| declared.get(key) == Some(value)));
        }
    }

    /// Takes in a request. What it does not give, or gives as we replied, stays as it was, so a
    /// percentage never compounds. With no swap field, the amount of swap stays too.
    pub fn absorb(&mut self, request: &Resources) {
        let mut request = request.clone();
        if request.memory_and_swap == self.carried_swap_total {
            request.memory_and_swap = 0;
        }
        // These go first, because they would hide the typed field of the same setting.
        request.unified.retain(|name, text| {
            let parsed = File::unified(name).and_then(|file| file.parse(text, Units::Kernel));
            !parsed.is_ok_and(|pairs| pairs.iter().all(|(key, value)| self.is_echo(key, value)))
        });
        let known_memory = self.claims.get(&File::MemoryMax.into()).and_then(Value::limit);
        let (mut given, refusals) = request.settings(known_memory);
        given.retain(|key, value| !self.is_echo(key, value));
        self.claim(given);
        self.refusals = refusals;
    }

    pub fn claim(&mut self, values: impl IntoIterator<Item = (Key, Value)>) {
        for (key, value) in values {
            let whole = self.claims.get(&key).map_or_else(|| value.clone(), |old| value.or(old));
            self.claims.insert(key, whole);
        }
    }

    /// The refusals of names that are no setting at all.
    pub fn stray_refusals(&self) -> impl Iterator<Item = (&String, &String)> {
        self.refusals.iter().filter(|(name, _)| File::unified(name).is_err())
    }

    fn is_echo(&self, key: &Key, value: &Value) -> bool {
        self.carried.get(key) == Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MI: i64 = 1 << 20;

    fn claimed(runtime: &Runtime, file: File) -> Value {
        runtime.claims[&file.into()].clone()
    }

    #[test]
    fn zeros_in_an_update_mean_unchanged() {
        let mut runtime = Runtime::default();
        runtime.absorb(&Resources {
            cpu_quota: 100_000,
            cpu_period: 100_000,
            memory: 64 * MI,
            ..Resources::default()
        });
        let before = runtime.claims.clone();
        runtime.absorb(&Resources {
            cpus: "2-3".into(),
            cpu_period: 100_000,
            ..Resources::default()
        });
        assert_eq!(
            runtime.claims.remove(&File::Cpus.into()),
            Some(Value::Ids("2-3".parse().unwrap()))
        );
        assert_eq!(runtime.claims, before);
    }

    #[test]
    fn swap_stays_the_same_amount_when_a_resize_gives_none() {
        let mut runtime = Runtime::default();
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
        let mut runtime = Runtime::default();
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
