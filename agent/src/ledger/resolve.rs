//! Keeps what is wanted of each cgroup in step with what is known of it.

use std::collections::BTreeMap;

use cgwarden_model::{
    identity::{ContainerId, ManagedId},
    policy::{Manager, Subject, Version, koordinator::Member},
    setting::{File, Key, Value},
};

use super::{Container, Frozen, Ledger, Local, Operators, Pod, Runtime, Wanted, World};

impl Ledger {
    /// Works out anew what is wanted of a cgroup. True if that changed.
    pub fn resolve(&mut self, id: &ManagedId, world: &World, cause: &str) -> bool {
        if let ManagedId::Container(id) = id {
            self.settle_doubts(id, world);
        }
        self.admit(id, world);
        if let ManagedId::Container(id) = id {
            self.freeze(id, world);
        }
        let Some((pod, container)) = self.family(id) else { return false };
        let is_paused =
            world.pause.is_some() || pod.is_paused(container.map(|container| &*container.name));
        let wanted = world.in_files(self.claims(id, world, &pod.operators));
        self.unit_mut(id).is_some_and(|unit| unit.want(wanted, is_paused, cause))
    }

    /// The claims on a cgroup by v2 name, as they would be in that world and with those operators.
    pub fn claims(&self, id: &ManagedId, world: &World, operators: &Operators) -> Wanted {
        let Some(unit) = self.unit(id) else { return Wanted::new() };
        let mut wanted = self.claims_under(id, world, operators, &unit.approvals.versions);
        self.mark_gated(id, world, operators, &mut wanted);
        wanted
    }

    /// The same with these versions of the gated policies.
    pub(super) fn claims_under(
        &self,
        id: &ManagedId,
        world: &World,
        operators: &Operators,
        approved: &[Version],
    ) -> Wanted {
        let Some((pod, container)) = self.family(id) else { return Wanted::new() };
        let subject = Subject { approved: Some(approved), ..pod.running(container) };
        let local = Local { operators, ..self.local(pod, container) };
        match container {
            Some(container) => world.container_claims(&subject, &container.runtime, local),
            None => world.pod_claims(&subject, &self.cpusets_of(pod), &self.members(pod), local),
        }
    }

    pub fn local<'a>(&self, pod: &'a Pod, container: Option<&'a Container>) -> Local<'a> {
        let frozen = container.map_or(&[][..], |container| &container.frozen);
        Local { operators: &pod.operators, frozen, curve: self.curve() }
    }

    /// Fixes the files that a policy has newly made immutable.
    fn freeze(&mut self, id: &ContainerId, world: &World) -> Option<()> {
        let unit = ManagedId::Container(id.clone());
        let (pod, container) = self.family(&unit).filter(|_| !world.restores())?;
        let (subject, known) = (pod.running(container), &container?.frozen);
        let named = world
            .enforcing(&subject)
            .flat_map(|policy| policy.immutable.iter().map(|file| (*file, &policy.name)));
        let new: BTreeMap<_, _> = named
            .filter(|(file, _)| known.iter().all(|frozen| frozen.file.file != *file))
            .collect();
        let claims = (!new.is_empty()).then(|| self.claims(&unit, world, &pod.operators))?;
        let frozen: Vec<_> = new
            .into_iter()
            .filter_map(|(file, policy)| Frozen::new(file, policy, &claims))
            .collect();
        self.edit_container(id).map(|container| container.frozen.extend(frozen))
    }

    /// A container that was found running may hold our own earlier edits. A doubted value is
    /// taken for one if a claim of ours is on it and the original is known. Any other may be
    /// another plugin's, and stays the runtime's.
    fn settle_doubts(&mut self, id: &ContainerId, world: &World) -> Option<()> {
        let (pod, container) = self.family(&ManagedId::Container(id.clone()))?;
        let (name, runtime) = container.map(|container| (&container.name, &container.runtime))?;
        let doubt = runtime.doubt.as_ref().filter(|doubt| !doubt.keys.is_empty())?;
        let declared = pod.spec.as_ref().and_then(|spec| spec.as_kubelet_asks(name));
        let originals = doubt.originals(declared.as_ref());

        let mut trial = runtime.clone();
        for original in &originals {
            trial.settle(original);
        }
        let claims =
            world.container_claims(&pod.subject(Some(name)), &trial, self.local(pod, container));
        let mut settled = runtime.clone();
        for original in &originals {
            let claim = claims.get(&original.key).and_then(|want| want.claim.as_ref());
            let Some(claim) = claim.filter(|claim| claim.manager != Manager::Runtime) else {
                continue;
            };
            if original.is_certain || runtime.claims.get(&original.key) == Some(&claim.value) {
                settled.settle(original);
            }
        }
        if settled != *runtime {
            let (uid, name) = (pod.uid.clone(), name.clone());
            self.edit_pod(&uid)?.operators.note_size(&name, &settled.claims);
            let container = self.edit_container(id)?;
            container.runtime = settled;
            container.remember_carried(&world.node);
        }
        Some(())
    }

    /// One for each name: a container that has just ended may overlap with its successor.
    fn members<'a>(&'a self, pod: &'a Pod) -> Vec<Member<'a>> {
        let live = self.containers_of(pod).map(|container| (&container.name, &container.runtime));
        let coming = pod.creations().map(|creation| (&creation.name, &creation.runtime));
        let named: BTreeMap<_, _> = live.chain(coming).collect();
        named.into_iter().map(|(name, runtime)| Member { name, runtime: &runtime.claims }).collect()
    }

    /// What kubelet gave a pod's containers together, which bounds a policy's cpuset for the pod.
    fn cpusets_of(&self, pod: &Pod) -> Runtime {
        let union = |file: File| {
            let key = Key::from(file);
            let sets = self
                .containers_of(pod)
                .filter_map(|container| container.runtime.claims.get(&key)?.ids());
            Some((file.into(), Value::Ids(sets.cloned().reduce(|all, set| all.union(&set))?)))
        };
        Runtime {
            claims: [File::Cpus, File::Mems].into_iter().filter_map(union).collect(),
            ..Runtime::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::{
        identity::PodUid,
        policy::{Amounts, Annotations, Declared, PodSpec},
        setting::{Node, Resources},
    };

    use super::*;
    use crate::ledger::{Container, PodFact, Time};

    /// What is wanted of a container that is found with no record of it. All amounts are MiB.
    fn wanted(
        policy: &str,
        created: i64,
        stored: i64,
        declared: Option<u64>,
        kubernetes: bool,
    ) -> u64 {
        let mut world = World::example(Node::example_v2(), &[policy]);
        world.links.kubernetes = kubernetes;
        let (uid, id) = (PodUid::new("u").unwrap(), ContainerId::new("c").unwrap());
        let mut ledger = Ledger::default();
        let pod = PodFact {
            uid: uid.clone(),
            namespace: "n".into(),
            name: "p".into(),
            labels: [].into(),
            annotations: Annotations::default(),
            path: None,
            runtime_handler: None,
        };
        ledger.learn_pod(&pod, Time::ZERO);
        ledger.pod_mut(&uid).unwrap().spec = declared.map(|declared| {
            let limits = Amounts { memory: Some(declared << 20), ..Amounts::default() };
            PodSpec {
                containers: vec![Declared { name: "app".into(), limits, ..Declared::default() }],
                ..PodSpec::default()
            }
        });
        let limited =
            |mebibytes: i64| Resources { memory: mebibytes << 20, ..Resources::default() };
        let mut runtime = Runtime::late();
        runtime.refresh(&limited(stored), Some(&limited(created)));
        ledger.add_container(Container::new(id.clone(), uid, "app".into(), runtime, Time::ZERO));

        let id = ManagedId::Container(id);
        ledger.resolve(&id, &world, "");
        let claim = ledger.unit(&id).unwrap().wanted[&File::MemoryMax.into()].claim.clone();
        claim.unwrap().value.limit().unwrap().amount().unwrap() >> 20
    }

    #[test]
    fn an_earlier_agent_s_edit_is_not_taken_for_kubelet_s_value() {
        let half = "container: {memory: {max: 50%}}";
        assert_eq!(wanted(half, 64, 32, None, false), 32);
        assert_eq!(wanted(half, 64, 64, None, false), 32);
        // It was resized to 128, and our half of that is what it was created with.
        assert_eq!(wanted(half, 64, 64, Some(128), true), 64);
        assert_eq!(wanted(half, 64, 64, None, true), 64);
    }

    #[test]
    fn another_plugin_s_value_stands_where_we_claim_nothing() {
        assert_eq!(wanted("container: {memory: {high: 50%}}", 64, 48, Some(64), true), 48);
    }
}
