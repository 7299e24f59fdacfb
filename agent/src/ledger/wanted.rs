//! From the claims on a cgroup to the value that is wanted of each file.

use std::{collections::BTreeMap, sync::Arc};

use super::Runtime;
use crate::{
    identity::PodUid,
    policy::{Basis, Catalog, Inject, Manager, Mode, Policy, Subject},
    setting::{File, Key, Node, Settings, State, Status, Value, v1},
};

/// Everything outside a pod that decides what is wanted of it.
#[derive(Clone, Debug)]
pub struct World {
    pub node: Arc<Node>,
    pub catalog: Catalog,
    /// Whether the whole agent only reports.
    pub audit: bool,
    /// Whether the runtime's own values are only reported.
    pub reports_runtime: bool,
    /// The agent's own pod, which no policy selects.
    pub own_pod: Option<PodUid>,
}

pub type Wanted = BTreeMap<Key, Want>;

/// The outcome of all claims on one setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Want {
    /// The highest claim that can be put in force.
    pub claim: Option<Claim>,
    /// A claim above that one, which cannot or is only audited.
    pub unmet: Option<Box<Unmet>>,
    /// The highest first.
    pub managers: Vec<Manager>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub manager: Manager,
    pub value: Value,
    /// Whether the guard is skipped.
    pub force: bool,
    /// How the value falls short of what was asked.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unmet {
    pub manager: Manager,
    pub value: Option<Value>,
    pub status: Status,
}

impl Want {
    /// Offers must come from the highest down.
    fn offer(&mut self, manager: Manager, offer: Result<Claim, (Option<Value>, Status)>) {
        match offer {
            _ if self.claim.is_some() => {}
            Ok(claim) => self.claim = Some(claim),
            Err((value, status)) => {
                self.unmet.get_or_insert_with(|| {
                    Box::new(Unmet { manager: manager.clone(), value, status })
                });
            }
        }
        if !self.managers.contains(&manager) {
            self.managers.push(manager);
        }
    }
}

impl World {
    /// The policies for a pod or container, the lowest first.
    fn selecting<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Policy>> {
        let is_own = self.own_pod.as_ref().is_some_and(|own| own.as_str() == subject.uid);
        self.catalog.policies().iter().filter(move |policy| !is_own && policy.selects(subject))
    }

    /// The policies that may change a pod or container, the lowest first.
    pub fn enforcing<'a>(
        &'a self,
        subject: &'a Subject<'_>,
    ) -> impl Iterator<Item = &'a Arc<Policy>> {
        self.selecting(subject).filter(|policy| !self.audits(policy))
    }

    pub fn audits(&self, policy: &Policy) -> bool {
        self.audit || policy.mode == Mode::Audit
    }

    /// What is added to a new pod or container. For each name the highest policy wins.
    pub fn injection(&self, subject: &Subject<'_>) -> Inject {
        let mut all = Inject::default();
        for policy in self.enforcing(subject) {
            let Inject { env, annotations, pod_labels, pod_annotations } = policy.inject.clone();
            all.env.extend(env);
            all.annotations.extend(annotations);
            all.pod_labels.extend(pod_labels);
            all.pod_annotations.extend(pod_annotations);
        }
        all
    }

    pub fn oom_score_adj(&self, subject: &Subject<'_>) -> Option<(Manager, i64)> {
        self.enforcing(subject)
            .filter_map(|policy| Some((policy.manager(), policy.oom_score_adj?)))
            .last()
    }

    /// The claims on each setting, by v2 name. For a pod, `runtime` only bounds the policies.
    pub fn claims(&self, subject: &Subject<'_>, runtime: &Runtime) -> Wanted {
        let is_pod = subject.container.is_none();
        let mut rules: BTreeMap<Key, Vec<_>> = BTreeMap::new();
        let refused: BTreeMap<Key, _> = runtime
            .refusals
            .iter()
            .filter_map(|(name, why)| Some((File::unified(name).ok()?.into(), why)))
            .collect();
        if !is_pod {
            rules.extend(
                runtime.claims.keys().chain(refused.keys()).map(|key| (key.clone(), Vec::new())),
            );
        }
        for policy in self.selecting(subject).rev() {
            for (key, rule) in policy.rules(subject, &self.node) {
                rules.entry(key).or_default().push((policy, rule));
            }
        }

        let (mut wanted, mut decided) = (Wanted::new(), Settings::new());
        for (key, rules) in rules {
            let mut want = Want::default();
            let basis =
                Basis { runtime: &runtime.claims, decided: &decided, is_pod, node: &self.node };
            for (policy, rule) in rules {
                let offer = match rule.value(&key, basis) {
                    Ok((value, _)) if self.audits(policy) => {
                        Err((Some(value), State::Audit.because("it is only audited")))
                    }
                    Ok((value, note)) => {
                        Ok(Claim { manager: policy.manager(), value, force: policy.forces(), note })
                    }
                    Err(status) if self.audits(policy) => {
                        Err((None, State::Audit.because(format!("it would be {status}"))))
                    }
                    Err(status) => Err((None, status)),
                };
                want.offer(policy.manager(), offer);
            }
            if let Some(why) = refused.get(&key) {
                want.offer(Manager::Runtime, Err((None, State::Refused.because(*why))));
            }
            if let Some(value) = runtime.claims.get(&key).filter(|_| !is_pod) {
                let offer = match v1::lower(&key, value, &decided, &self.node) {
                    Ok(_) => Ok(Claim {
                        manager: Manager::Runtime,
                        value: value.clone(),
                        force: false,
                        note: None,
                    }),
                    Err(status) => Err((Some(value.clone()), status)),
                };
                want.offer(Manager::Runtime, offer);
            }
            decided.extend(want.claim.as_ref().map(|claim| (key.clone(), claim.value.clone())));
            // Without the same limit on reservations, a mapping succeeds and its use is a SIGBUS.
            if let File::HugetlbMax(size) = key.file {
                wanted.insert(File::HugetlbRsvdMax(size).into(), want.clone());
            }
            wanted.insert(key, want);
        }
        wanted
    }

    /// The same claims, by this node's real files.
    pub fn in_files(&self, claims: &Wanted) -> Wanted {
        if self.node.v1.is_empty() {
            return claims.clone();
        }
        let memory = claims.get(&File::MemoryMax.into()).and_then(|want| want.claim.as_ref());
        let others: Settings =
            memory.map(|claim| (File::MemoryMax.into(), claim.value.clone())).into_iter().collect();
        let mut wanted = Wanted::new();
        for (key, want) in claims {
            let files = v1::files(key.file, &self.node);
            if files.is_empty() {
                wanted.insert(key.clone(), want.clone());
            }
            for (index, file) in files.into_iter().enumerate() {
                let part = |value: &Value| {
                    let parts = v1::lower(key, value, &others, &self.node).ok()?;
                    parts.into_iter().find(|(part, _)| part.file == file).map(|(_, value)| value)
                };
                let claim = want.claim.as_ref().and_then(|claim| {
                    let force = claim.force
                        || file == File::Memsw && memory.is_some_and(|memory| memory.force);
                    Some(Claim { value: part(&claim.value)?, force, ..claim.clone() })
                });
                let unmet = want.unmet.as_deref().map(|unmet| Unmet {
                    value: unmet.value.as_ref().and_then(part),
                    ..unmet.clone()
                });
                let unmet = unmet.filter(|unmet| index == 0 || unmet.value.is_some()).map(Box::new);
                if claim.is_some() || unmet.is_some() {
                    wanted.insert(
                        key.in_file(file),
                        Want { claim, unmet, managers: want.managers.clone() },
                    );
                }
            }
        }
        wanted
    }
}

#[cfg(test)]
impl World {
    /// A node with policies `p0`, `p1` and so on, from the insides of their specs.
    pub fn example(node: Node, specs: &[&str]) -> Self {
        let policies = specs
            .iter()
            .enumerate()
            .map(|(n, spec)| Policy::example(&format!("p{n}"), spec).unwrap());
        Self {
            node: Arc::new(node),
            catalog: Catalog::example(policies),
            audit: false,
            reports_runtime: false,
            own_pod: None,
        }
    }

    pub fn example_subject() -> Subject<'static> {
        static LABELS: BTreeMap<String, String> = BTreeMap::new();
        Subject {
            uid: "u",
            namespace: "shop",
            labels: &LABELS,
            qos: None,
            runtime_handler: None,
            container: Some("app"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::setting::{Curve, Resources};

    /// What is wanted of one file of a container with half a CPU, 100Mi and CPUs 2-5.
    fn wanted(world: &World, file: &str) -> String {
        let mut runtime = Runtime::default();
        runtime.absorb(&Resources {
            cpu_quota: 50_000,
            cpu_period: 100_000,
            memory: 100 << 20,
            cpus: "2-5".into(),
            ..Resources::default()
        });
        let wanted = world.in_files(&world.claims(&World::example_subject(), &runtime));
        let key = Key::try_from(file.to_owned()).unwrap();
        let Want { claim, unmet, .. } = &wanted[&key];
        let claim = claim
            .iter()
            .map(|c| format!("{} by {}", key.print(&c.value, Curve::Linear), c.manager));
        let unmet =
            unmet.iter().map(|unmet| format!("{} {}", unmet.manager, unmet.status.state.name()));
        claim.chain(unmet).collect::<Vec<_>>().join("; ")
    }

    fn on_v2(container: &str, file: &str) -> String {
        wanted(&World::example(Node::example_v2(), &[&format!("container: {{{container}}}")]), file)
    }

    #[test]
    fn amounts_follow_the_runtime() {
        for (container, file, expected) in [
            ("memory: {high: 80%}", "memory.high", "83886080 by policy/p0"),
            ("memory: {max: 150%, swap: 50%}", "memory.swap.max", "52428800 by policy/p0"),
            ("memory: {low: 100% of request}", "memory.low", "policy/p0 unresolved"),
            ("hugetlb: {2MB: 50%}", "hugetlb.2MB.max", "policy/p0 unresolved"),
            ("hugetlb: {2MB: 5Mi}", "hugetlb.2MB.rsvd.max", "4194304 by policy/p0"),
            ("cpu: {limit: 1500m}", "cpu.max", "150000 100000 by policy/p0"),
            ("cpu: {limit: 200%, period: 10ms}", "cpu.max", "10000 10000 by policy/p0"),
            ("cpu: {period: 50ms}", "cpu.max", "25000 50000 by policy/p0"),
            ("cpu: {limit: max}", "cpu.max", "max 100000 by policy/p0"),
            ("cpu: {burst: 50%}", "cpu.max.burst", "25000 by policy/p0"),
            ("cpu: {burst: 20ms}", "cpu.max.burst", "20000 by policy/p0"),
            ("cpu: {limit: max, burst: 20ms}", "cpu.max.burst", "policy/p0 ineffective"),
        ] {
            assert_eq!(on_v2(container, file), expected, "{container}");
        }
    }

    #[test]
    fn quota_and_burst_stay_within_what_the_kernel_takes() {
        assert_eq!(on_v2("cpu: {limit: 5m}", "cpu.max"), "1000 100000 by policy/p0");
        assert_eq!(on_v2("cpu: {burst: 1000%}", "cpu.max.burst"), "50000 by policy/p0");
    }

    #[test]
    fn a_cpuset_keeps_to_what_kubelet_gave() {
        assert_eq!(on_v2("cpuset: {cpus: 0-3}", "cpuset.cpus"), "2-3 by policy/p0");
        assert_eq!(
            on_v2("cpuset: {cpus: 0-1}", "cpuset.cpus"),
            "2-5 by runtime; policy/p0 refused"
        );
        assert_eq!(on_v2("cpuset: {cpus: 0-1, override: true}", "cpuset.cpus"), "0-1 by policy/p0");
        assert_eq!(
            on_v2("cpuset: {cpus: 0-99, override: true}", "cpuset.cpus"),
            "2-5 by runtime; policy/p0 refused"
        );
    }

    #[test]
    fn the_highest_claim_that_is_not_audited_wins() {
        let specs = [
            "priority: 5, container: {memory: {max: 1Mi}}",
            "container: {memory: {max: 2Mi}}",
            "priority: 9, mode: Audit, container: {memory: {max: 3Mi}}",
        ];
        let mut world = World::example(Node::example_v2(), &specs);
        assert_eq!(wanted(&world, "memory.max"), "1048576 by policy/p0; policy/p2 audit");
        world.audit = true;
        assert_eq!(wanted(&world, "memory.max"), "104857600 by runtime; policy/p2 audit");
        world.own_pod = PodUid::new("u").ok();
        assert_eq!(wanted(&world, "memory.max"), "104857600 by runtime");
    }

    #[test]
    fn on_v1_swap_is_added_to_the_winning_limit() {
        let world = World::example(
            Node::example_v1(),
            &["container: {memory: {max: 2Mi, swap: 1Mi, high: 1Mi}}"],
        );
        assert_eq!(wanted(&world, "memory.memsw.limit_in_bytes"), "3145728 by policy/p0");
        assert_eq!(wanted(&world, "memory.high"), "policy/p0 unsupported");
        assert_eq!(wanted(&world, "cpu.cfs_quota_us"), "50000 by runtime");
    }
}
