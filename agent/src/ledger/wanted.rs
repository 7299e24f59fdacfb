//! From the claims on a cgroup to the value that is wanted of each file.

use std::collections::BTreeMap;

use super::{Runtime, World};
use crate::{
    policy::{Basis, Manager, Rule, Subject, koordinator::Member},
    setting::{File, Key, Settings, State, Status, Value, v1},
};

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

/// One manager's rule for one setting.
struct Bid {
    manager: Manager,
    rule: Rule,
    is_audited: bool,
    force: bool,
}

/// The bids on each setting, the highest first.
type Bids = BTreeMap<Key, Vec<Bid>>;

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
    /// The claims on each of a container's settings, by v2 name.
    pub fn claims(&self, subject: &Subject<'_>, runtime: &Runtime) -> Wanted {
        let name = subject.container.unwrap_or_default();
        let mut bids = self.policy_bids(subject);
        for (key, rule) in subject.annotations.rules(name) {
            let allowing =
                || self.selecting(subject).filter(|policy| policy.allows_annotation(key.file));
            let (rule, is_audited) = match allowing().map(|policy| self.audits(policy)).min() {
                Some(is_audited) => (rule, is_audited),
                None => (
                    Rule::Impossible(State::Refused.because("no policy allows this annotation")),
                    false,
                ),
            };
            bids.entry(key).or_default().push(Bid {
                manager: Manager::Annotation,
                rule,
                is_audited,
                force: false,
            });
        }
        let theirs =
            self.koordinator(subject).map(|pod| pod.container_rules(name, &runtime.claims));
        self.add_koordinator(&mut bids, theirs);
        for key in runtime.claims.keys() {
            bids.entry(key.clone()).or_default();
        }
        self.decide(bids, subject, runtime)
    }

    /// The same for a pod's own cgroup, where `bounds` only bounds the policies.
    pub fn pod_claims(
        &self,
        subject: &Subject<'_>,
        bounds: &Runtime,
        members: &[Member<'_>],
    ) -> Wanted {
        let mut bids = self.policy_bids(subject);
        self.add_koordinator(
            &mut bids,
            self.koordinator(subject).map(|pod| pod.pod_rules(members, &self.node)),
        );
        self.decide(bids, subject, bounds)
    }

    fn policy_bids(&self, subject: &Subject<'_>) -> Bids {
        let mut bids = Bids::new();
        for policy in self.selecting(subject).rev() {
            for (key, rule) in policy.rules(subject, &self.node) {
                let bid = Bid {
                    manager: policy.manager(),
                    rule,
                    is_audited: self.audits(policy),
                    force: policy.forces(),
                };
                bids.entry(key).or_default().push(bid);
            }
        }
        bids
    }

    fn add_koordinator(&self, bids: &mut Bids, rules: Option<BTreeMap<Key, Rule>>) {
        for (key, rule) in rules.into_iter().flatten() {
            bids.entry(key).or_default().push(Bid {
                manager: Manager::Koordinator,
                rule,
                is_audited: self.audit,
                force: false,
            });
        }
    }

    fn decide(&self, mut bids: Bids, subject: &Subject<'_>, runtime: &Runtime) -> Wanted {
        let is_pod = subject.container.is_none();
        let declared = subject.declared(subject.container.unwrap_or_default());
        let refused: BTreeMap<Key, _> = runtime
            .refusals
            .iter()
            .filter_map(|(name, why)| Some((File::unified(name).ok()?.into(), why)))
            .collect();
        for key in refused.keys() {
            bids.entry(key.clone()).or_default();
        }

        let (mut wanted, mut decided) = (Wanted::new(), Settings::new());
        for (key, bids) in bids {
            let mut want = Want::default();
            let basis = Basis {
                runtime: &runtime.claims,
                decided: &decided,
                declared: &declared,
                is_pod,
                node: &self.node,
            };
            for Bid { manager, rule, is_audited, force } in bids {
                let value = if self.links.kubernetes && runtime.doubts(&key) && rule.compounds() {
                    Err(State::Unresolved.because("the runtime's value may be this very rule's result, and the Pod spec has not settled that yet"))
                } else {
                    rule.value(&key, basis)
                };
                let offer = match value {
                    Ok((value, _)) if is_audited => {
                        Err((Some(value), State::Audit.because("it is only audited")))
                    }
                    Ok((value, note)) => Ok(Claim { manager: manager.clone(), value, force, note }),
                    Err(status) if is_audited => {
                        Err((None, State::Audit.because(format!("it would be {status}"))))
                    }
                    Err(status) => Err((None, status)),
                };
                want.offer(manager, offer);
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
mod tests {
    use super::*;
    use crate::{
        identity::PodUid,
        policy::{Amounts, Annotations, Declared, PodSpec},
        setting::{Curve, Node, Resources},
    };

    /// What is wanted of one file of a container with half a CPU, 100Mi and CPUs 2-5.
    fn wanted(world: &World, file: &str) -> String {
        wanted_of(&World::example_subject(), world, file)
    }

    fn wanted_of(subject: &Subject<'_>, world: &World, file: &str) -> String {
        let mut runtime = Runtime::default();
        runtime.absorb(&Resources {
            cpu_quota: 50_000,
            cpu_period: 100_000,
            memory: 100 << 20,
            cpus: "2-5".into(),
            ..Resources::default()
        });
        let wanted = world.in_files(&world.claims(subject, &runtime));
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
    fn a_share_of_the_request_comes_from_the_pod_spec() {
        let requests = Amounts { cpu: Some(200), memory: Some(40 << 20), ..Amounts::default() };
        let spec = PodSpec {
            containers: vec![Declared { name: "app".into(), requests, ..Declared::default() }],
            ..PodSpec::default()
        };
        let subject = Subject { spec: Some(&spec), ..World::example_subject() };
        let world = World::example(
            Node::example_v2(),
            &["container: {cpu: {limit: 150% of request}, memory: {low: 50% of request}}"],
        );
        assert_eq!(wanted_of(&subject, &world, "cpu.max"), "30000 100000 by policy/p0");
        assert_eq!(wanted_of(&subject, &world, "memory.low"), "20971520 by policy/p0");
    }

    #[test]
    fn an_annotation_needs_a_policy_s_leave_and_lifts_no_limit() {
        let policies = [
            "allowAnnotations: [memory.high, memory.max, memory.swap.max, cpu.max, cpuset.cpus, pids.max]",
            "container: {unified: {pids.max: 99}}",
        ];
        let world = World::example(Node::example_v2(), &policies);
        for (file, text, expected) in [
            ("memory.high", "50%", "52428800 by annotation"),
            ("memory.max", "64Mi", "67108864 by annotation"),
            ("memory.max", "101Mi", "104857600 by runtime; annotation refused"),
            ("memory.max", "max", "104857600 by runtime; annotation refused"),
            ("memory.max", "lots", "104857600 by runtime; annotation refused"),
            ("memory.swap.max", "1Mi", "annotation refused"),
            ("cpu.max", "50000 1000", "50000 100000 by runtime; annotation refused"),
            ("cpuset.cpus", "0-2", "2 by annotation"),
            ("memory.low", "1Mi", "annotation refused"),
            ("pids.max", "5", "99 by policy/p1"),
        ] {
            let annotations =
                Annotations::example(&[(&format!("set.cgwarden.io/{file}.app"), text)]);
            let subject = Subject { annotations: &annotations, ..World::example_subject() };
            assert_eq!(wanted_of(&subject, &world, file), expected, "{file}={text}");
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
