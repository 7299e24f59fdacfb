//! The steps in a container's life, from when it has an id.

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId},
    setting::{File, Refusals},
};
use tokio::sync::oneshot;

use super::{Answer, Refusal, Shared, core::Core};
use crate::ledger::{Container, ContainerFact, Runtime, Stage, Time, Via, WindowKind};

impl Shared {
    pub(super) fn advance(
        &self,
        core: &mut Core,
        via: Via,
        stage: Stage,
        fact: &ContainerFact,
        now: Time,
    ) -> Result<Answer, Refusal> {
        let (id, mut answer) = (&fact.id, Answer::default());
        let is_known = core.ledger.container(id.as_str()).is_some();
        let has_ended = core.ledger.ended(id.as_str()).is_some();
        // NRI tells of the removal of containers that ended long ago.
        let is_over = has_ended || stage == Stage::Stopped && via != Via::Proxy;
        if !is_known && is_over && !matches!(stage, Stage::Starting | Stage::Made) {
            return Ok(answer);
        }
        if !is_known && !core.adopt(fact, via, stage, now)? {
            self.metrics.late_container();
        }
        let container = core.ledger.edit_container(id).ok_or(Refusal::NoPod)?;
        let (unit_id, pod_id) =
            (ManagedId::Container(id.clone()), ManagedId::Pod(container.pod.clone()));
        let is_repeat = std::mem::take(&mut container.is_updated_by_proxy) && via == Via::Nri;
        match via {
            Via::Nri if is_repeat && stage == Stage::Updating => return Ok(answer),
            Via::Cri { asked } => {
                // An update is stored only after its hook.
                if container.heard > asked || container.unit.is_open(WindowKind::Update, now) {
                    return Ok(answer);
                }
                if fact.resources.is_some() {
                    container.unit.answered = asked;
                }
            }
            _ => container.heard = now,
        }
        container.runtime.bypasses_proxy &= via != Via::Proxy;
        core.absorb(via, stage, fact);
        // Before the reply, which must not carry a claim that the resize ends.
        core.follow_resize(&unit_id);

        let container = core.ledger.edit_container(id).ok_or(Refusal::NoPod)?;
        match stage {
            Stage::Starting => container.unit.open(WindowKind::Start, now),
            Stage::Made => container.unit.made(now),
            Stage::Started | Stage::Found => container.unit.close(WindowKind::Start, now),
            Stage::Updated => container.unit.close(WindowKind::Update, now),
            Stage::Stopped => container.stopping = true,
            Stage::Updating => {
                let asked = fact.resources.as_ref().filter(|resources| !resources.is_empty());
                container.unit.open(
                    if asked.is_some() { WindowKind::Update } else { WindowKind::Blind },
                    now,
                );
                container.since = now;
                container.is_updated_by_proxy = via == Via::Proxy && asked.is_some();
                answer.resources = asked.and_then(|asked| self.edit_update(core, via, id, asked));
                answer.ready = core.prepare_update(&unit_id, &pod_id, now);
            }
        }
        if matches!(stage, Stage::Starting | Stage::Updating) || !is_known {
            core.ledger
                .edit_container(id)
                .ok_or(Refusal::NoPod)?
                .remember_carried(&core.world.node);
        }
        let cause = match stage {
            Stage::Updating | Stage::Updated => "a resize or other update",
            Stage::Found if is_known => "an update that no hook told of",
            Stage::Found => "the container was found running",
            _ => "the container started",
        };
        core.resolve(&unit_id, cause);
        core.resolve(&pod_id, cause);
        core.queue.mark(&unit_id).locate(Trigger::Hook).all |= stage != Stage::Stopped;
        if stage == Stage::Made {
            answer.ready = vec![core.wait_for(&pod_id), core.wait_for(&unit_id)];
        } else if stage == Stage::Started && via == Via::Proxy {
            answer.ready.push(core.wait_for(&unit_id));
        }
        Ok(answer)
    }
}

impl Core {
    /// Starts to track a container. False if its creation was missed.
    fn adopt(
        &mut self,
        fact: &ContainerFact,
        via: Via,
        stage: Stage,
        now: Time,
    ) -> Result<bool, Refusal> {
        let pod = fact.pod.as_ref().ok_or(Refusal::NoPod)?;
        if self.ledger.containers().len() >= self.max_containers {
            return Err(Refusal::Full(self.max_containers, "containers"));
        }
        self.learn_pod(pod, now)?;
        let known = self.ledger.edit_pod(&pod.uid).ok_or(Refusal::NoPod)?;
        if stage == Stage::Stopped {
            // If its directory is not there now, it never will be.
            known.unit.close(WindowKind::Start, now);
        }
        let creation = known.take_creation(&fact.id, &fact.name, fact.attempt);
        let is_late = creation.is_none();
        known.unit.is_late |= is_late;
        let late = || Runtime { bypasses_proxy: via != Via::Proxy, ..Runtime::late() };
        let runtime = creation.map_or_else(late, |creation| creation.runtime);
        let mut container =
            Container::new(fact.id.clone(), pod.uid.clone(), fact.name.clone(), runtime, now);
        container.unit.is_late = is_late;
        if stage == Stage::Started {
            container.unit.open(WindowKind::Start, now);
        }
        self.ledger.add_container(container);
        self.leftovers.retain(|_, name| name.id.as_ref() != Some(&fact.id));
        self.announce_refusals(&fact.id, &Refusals::new());
        self.attribute_kills(now);
        Ok(!is_late || stage == Stage::Stopped)
    }

    /// Takes in what a fact says of the runtime's values.
    fn absorb(&mut self, via: Via, stage: Stage, fact: &ContainerFact) -> Option<()> {
        let resources = fact.resources.as_ref().filter(|resources| !resources.is_empty())?;
        let (pod, container) = self.ledger.family(&ManagedId::Container(fact.id.clone()))?;
        let declared = pod.spec.as_ref().and_then(|spec| spec.as_kubelet_asks(&container?.name));
        let runtime = &mut self.ledger.edit_container(&fact.id)?.runtime;
        let known_refusals = runtime.refusals.clone();
        match (via, stage) {
            (_, Stage::Updating) => runtime.update(resources, declared.as_ref()),
            (Via::Proxy, _) if runtime.claims.is_empty() => runtime.absorb(resources),
            // Outside an update, a hook only repeats what the proxy remembers.
            (Via::Proxy, _) => return None,
            _ => runtime.refresh(resources, fact.created.as_ref()),
        }
        if via == Via::Proxy {
            runtime.oom_score_adj.get_or_insert(resources.oom_score_adj);
        }
        self.announce_refusals(&fact.id, &known_refusals);
        Some(())
    }

    /// Refusals of known files show as states of their settings. The rest have no setting.
    fn announce_refusals(&mut self, id: &ContainerId, known: &Refusals) {
        let Some(container) = self.ledger.container(id.as_str()) else { return };
        let new = container.runtime.stray_refusals().filter(|(name, _)| !known.contains_key(*name));
        let messages: Vec<_> = new
            .map(|(_, why)| format!("part of the runtime's request is refused: {why}"))
            .collect();
        for message in messages {
            self.warn(self.ledger.name(&ManagedId::Container(id.clone())), message);
        }
    }

    /// The runtime's update fails on a cgroup that is idle or has burst, and must not cross our
    /// call to systemd.
    fn prepare_update(
        &mut self,
        container: &ManagedId,
        pod: &ManagedId,
        now: Time,
    ) -> Vec<oneshot::Receiver<()>> {
        self.open_pod_update(pod, now);
        let in_the_way = |id: &&ManagedId| {
            let blocks = |file| self.ledger.unit(id).is_some_and(|unit| unit.cares_about(file));
            self.telling.as_ref() == Some(id)
                || [File::CpuIdle, File::CpuBurst, File::CfsBurst].into_iter().any(blocks)
        };
        let waited: Vec<_> = [container, pod].into_iter().filter(in_the_way).collect();
        waited.into_iter().map(|id| self.wait_for(id)).collect()
    }
}
