//! Random histories, held against a model that knows only numbers and the order of requests.

use std::time::Duration;

use cgwarden_model::setting::Node;
use proptest::prelude::*;

use super::*;
use crate::{
    claims::{Inputs, NodeContext, rank},
    ledger::{Ledger, PodInfo, RuntimeValues},
    store,
};

const FILES: [File; 3] = [File::MemoryMax, File::MemoryHigh, File::PidsMax];
const RUNTIME: usize = 9;

#[derive(Clone, Debug)]
enum Step {
    /// With `exact`, what is left out is released.
    Apply {
        manager: usize,
        values: BTreeMap<usize, u64>,
        exact: bool,
        force: bool,
        ttl: Option<u64>,
    },
    Release {
        manager: usize,
        file: usize,
    },
    Wait(u64),
    Resize(u64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let values = prop::collection::btree_map(0..3_usize, 1..4_u64, 0..3);
    let apply = (0..3_usize, values, any::<bool>(), any::<bool>(), prop::option::of(1..6_u64))
        .prop_map(|(manager, values, exact, force, ttl)| Step::Apply {
            manager,
            values,
            exact,
            force,
            ttl,
        });
    let step = prop_oneof![
        5 => apply,
        1 => (0..3_usize, 0..3_usize).prop_map(|(manager, file)| Step::Release { manager, file }),
        1 => (1..4_u64).prop_map(Step::Wait),
        1 => (1..4_u64).prop_map(Step::Resize),
    ];
    prop::collection::vec(step, 1..40)
}

/// For each file and manager: the turn at which it claimed, its value, and when that ends.
#[derive(Default)]
struct Model {
    table: BTreeMap<(usize, usize), (usize, u64, u64)>,
    now: u64,
}

impl Model {
    fn value(&self, file: usize) -> Option<u64> {
        let claims = self.table.iter().filter(|((of, _), _)| *of == file);
        claims.map(|(_, claim)| *claim).max().map(|(_, value, _)| value)
    }

    fn owners(&self, file: usize) -> Vec<usize> {
        let claims = self
            .table
            .iter()
            .filter(|((of, _), claim)| *of == file && Some(claim.1) == self.value(file));
        claims.map(|((_, manager), _)| *manager).collect()
    }

    /// Returns the conflicts, as file and owner.
    fn take(&mut self, turn: usize, step: &Step) -> Vec<(usize, usize)> {
        match step {
            Step::Apply { manager, values, exact, force, ttl } => {
                let changed = values
                    .iter()
                    .filter(|(file, value)| !force && self.value(**file) != Some(**value));
                let conflicts = changed.flat_map(|(file, _)| {
                    self.owners(*file).into_iter().map(|owner| (*file, owner))
                });
                let conflicts: Vec<_> = conflicts.filter(|(_, owner)| owner != manager).collect();
                if conflicts.is_empty() {
                    self.table.retain(|(_, owner), _| !exact || owner != manager);
                    let end = ttl.map_or(u64::MAX, |ttl| self.now + ttl);
                    self.table.extend(
                        values.iter().map(|(file, value)| ((*file, *manager), (turn, *value, end))),
                    );
                }
                return conflicts;
            }
            Step::Release { manager, file } => drop(self.table.remove(&(*file, *manager))),
            Step::Wait(seconds) => {
                self.now += seconds;
                self.table.retain(|_, (.., end)| *end > self.now);
            }
            Step::Resize(limit) => {
                let before = self.table.insert((0, RUNTIME), (0, *limit, u64::MAX));
                if before.is_some_and(|(_, old, _)| old != *limit) {
                    self.table.retain(|(file, manager), _| *file == 2 || *manager == RUNTIME);
                }
            }
        }
        Vec::new()
    }
}

#[derive(Default)]
struct Real {
    operators: OperatorClaims,
    runtime: RuntimeValues,
    now: Time,
}

fn claim(manager: &str, file: File, value: u64) -> OperatorClaim {
    let (level, since) = (Level::Container("app".into()), Time::ZERO);
    OperatorClaim {
        level,
        key: file.into(),
        value: Value::number(value),
        manager: manager.into(),
        since,
        until: None,
        reason: None,
        pod_raise: None,
    }
}

fn number(manager: &Manager) -> usize {
    manager.to_string().parse().unwrap_or(RUNTIME)
}

impl Real {
    fn below(runtime: &RuntimeValues, key: &Key) -> Vec<Owner> {
        let claim = runtime.requested.get(key).cloned();
        claim
            .map(|value| Owner { manager: Manager::Runtime, value, since: Time::ZERO })
            .into_iter()
            .collect()
    }

    fn take(&mut self, step: &Step) -> Vec<(usize, usize)> {
        let Self { operators, runtime, now } = self;
        match step {
            Step::Apply { manager, values, exact, force, ttl } => {
                let (name, until) =
                    (manager.to_string(), ttl.map(|ttl| *now + Duration::from_secs(ttl)));
                let claims = values.iter().map(|(file, value)| OperatorClaim {
                    until,
                    ..claim(&name, FILES[*file], *value)
                });
                let index = |key: &Key| FILES.iter().position(|file| *file == key.file).unwrap();
                if let Err(conflicts) =
                    operators.add(claims.collect(), *force, |key| Self::below(runtime, key))
                {
                    let mut conflicts: Vec<_> = conflicts
                        .iter()
                        .map(|(key, owner)| (index(key), number(&owner.manager)))
                        .collect();
                    conflicts.sort_unstable();
                    return conflicts;
                }
                operators.release(|old| {
                    *exact && *old.manager == name && !values.contains_key(&index(&old.key))
                });
                operators.note_size("app", &runtime.requested);
            }
            Step::Release { manager, file } => {
                drop(operators.release(|old| {
                    number(&old.manager()) == *manager && old.key.file == FILES[*file]
                }))
            }
            Step::Wait(seconds) => {
                *now += Duration::from_secs(*seconds);
                operators.expire(*now);
            }
            Step::Resize(limit) => {
                runtime.merge_requested([(File::MemoryMax.into(), Value::number(*limit))]);
                operators.follow_resize("app", &runtime.requested);
            }
        }
        // The claims go through the store, as they do when the agent restarts.
        let ((mut ledger, ..), uid) = (Ledger::example(), PodInfo::example().uid);
        ledger.edit_pod(&uid).unwrap().operators = operators.clone();
        *operators = store::as_after_restart(&ledger).pod(&uid).unwrap().operators.clone();
        Vec::new()
    }
}

proptest! {
    #[test]
    fn any_history_ends_as_the_model_says(steps in steps()) {
        let context = NodeContext::example(Node::example_v2(), &[]);
        let (mut model, mut real) = (Model::default(), Real::default());
        for (turn, step) in [Step::Resize(1)].iter().chain(&steps).enumerate() {
            prop_assert_eq!(real.take(step), model.take(turn, step));
            let inputs = Inputs { operators: &real.operators, now: real.now, ..context.example_inputs(&NodeContext::example_subject(), &real.runtime) };
            let desired = rank(&inputs).desired;
            for (index, key) in FILES.map(Key::from).iter().enumerate() {
                let value = desired.get(key).and_then(|desired| desired.winner.as_ref()?.value.limit()?.amount());
                let owners = real.operators.owners(Level::Container("app"), key, Real::below(&real.runtime, key));
                let mut owners: Vec<_> = owners.iter().map(|owner| number(&owner.manager)).collect();
                owners.sort_unstable();
                prop_assert_eq!((value, owners), (model.value(index), model.owners(index)));
            }
        }
    }
}

#[test]
fn a_pod_is_lifted_by_each_container_s_claim_in_force() {
    let mut operators = OperatorClaims {
        pod_limits: Settings::from_iter([(File::MemoryMax.into(), Value::number(100))]),
        ..OperatorClaims::default()
    };
    let mut claim = |container: &str, manager, value, pod_raise: Option<u64>| {
        let claim = OperatorClaim {
            level: Level::Container(container.into()),
            pod_raise: pod_raise.map(Limit::At),
            ..claim(manager, File::MemoryMax, value)
        };
        operators.add(vec![claim], true, |_| Vec::new()).unwrap();
        operators
            .raised_pod_limits(|_, _| Limit::At(0))
            .next()
            .map(|(.., value)| amount_of(Some(&value)))
    };
    assert_eq!(claim("app", "a", 80, Some(30)), Some(Limit::At(130)));
    assert_eq!(claim("log", "a", 55, Some(5)), Some(Limit::At(135)));
    assert_eq!(claim("app", "b", 80, None), Some(Limit::At(135)));
    assert_eq!(claim("app", "c", 40, None), Some(Limit::At(105)));
}
