//! What the runtime asked for, kept apart from our own edits that it hands back.

use serde::{Deserialize, Serialize};

use crate::setting::{File, Key, Refusals, Resources, Settings, Units, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
}

impl Runtime {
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
