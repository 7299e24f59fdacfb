//! What the runtime tells us, and what we answer.

use tokio::sync::oneshot;

use super::{Engine, Shared, core::Core, now, survey::Depth};
use crate::{
    identity::{ContainerId, PodUid, UnitId},
    ledger::{Container, ContainerFact, Creation, Fact, PodFact, Runtime, Stage, Time, WindowKind},
    plan::{self, Reply},
    policy::Inject,
    report::Trigger,
    setting::{File, Resources, State},
};

/// The edits to make to a request.
#[derive(Debug, Default)]
pub struct Answer {
    pub resources: Option<Resources>,
    pub inject: Inject,
    /// Ends once the cgroup is in the state that the runtime should find it in.
    pub ready: Vec<oneshot::Receiver<()>>,
}

/// Why a fact could not be taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the container is not known, and the request names no pod")]
    NoPod,
    #[error("{0}")]
    PolicyUnmet(String),
}

impl Engine {
    /// What this acknowledges is stored when it returns.
    pub fn tell(&self, fact: Fact) -> Result<Answer, Refusal> {
        let answer = self.0.take(&mut self.0.lock(), fact, now());
        self.0.write_down(false);
        answer
    }
}

impl Shared {
    fn take(&self, core: &mut Core, fact: Fact, now: Time) -> Result<Answer, Refusal> {
        match fact {
            Fact::PodStarting { pod, resources, overhead } => {
                core.learn_pod(&pod, now);
                let pod = core.ledger.edit_pod(&pod.uid).ok_or(Refusal::NoPod)?;
                (pod.sandbox_resources, pod.sandbox_overhead) =
                    (resources.settings(None).0, overhead.settings(None).0);
                Ok(Answer { inject: core.world.injection(&pod.subject(None)), ..Answer::default() })
            }
            Fact::PodStopped(uid) => {
                core.pod_stopped(&uid, now);
                Ok(Answer::default())
            }
            Fact::Creating { pod, name, attempt, resources } => {
                core.learn_pod(&pod, now);
                self.create(
                    core,
                    &pod.uid,
                    Creation { name, attempt, runtime: Runtime::default(), time: now },
                    &resources.unwrap_or_default(),
                )
            }
            Fact::Container(stage, fact) => self.advance(core, stage, &fact, now),
        }
    }

    fn create(
        &self,
        core: &mut Core,
        uid: &PodUid,
        mut creation: Creation,
        asked: &Resources,
    ) -> Result<Answer, Refusal> {
        creation.runtime.absorb(asked);
        let Reply { mut resources, unmet } = self
            .reply(core, uid, &creation.name, None, asked, &mut creation.runtime)
            .ok_or(Refusal::NoPod)?;

        let pod = core.ledger.edit_pod(uid).ok_or(Refusal::NoPod)?;
        let subject = pod.subject(Some(&creation.name));
        let failing: Vec<_> = core
            .world
            .enforcing(&subject)
            .filter(|policy| policy.fails_in(&pod.namespace))
            .map(|policy| policy.manager())
            .collect();
        let fatal = unmet.iter().filter(|(manager, _, status)| {
            failing.contains(manager) && status.state != State::Ineffective
        });
        let fatal: Vec<_> = fatal
            .map(|(manager, key, status)| format!("{manager} cannot be met: {key} is {status}"))
            .collect();
        if !fatal.is_empty() {
            return Err(Refusal::PolicyUnmet(fatal.join("; ")));
        }
        if let Some((_, score)) = core.world.oom_score_adj(&subject) {
            resources.oom_score_adj = score;
        }
        let inject = core.world.injection(&subject);
        creation.runtime.oom_score_adj = Some(resources.oom_score_adj);
        pod.expect(creation);
        Ok(Answer {
            resources: Some(resources).filter(|edited| edited != asked),
            inject,
            ready: Vec::new(),
        })
    }

    /// Reads the few files that the reply depends on, if a policy edits it at all. No read of a
    /// cgroup file waits for reclaim, so the lock can stay held.
    fn reply(
        &self,
        core: &Core,
        uid: &PodUid,
        name: &str,
        running: Option<&UnitId>,
        asked: &Resources,
        runtime: &mut Runtime,
    ) -> Option<Reply> {
        let pod = core.ledger.pod(uid)?;
        let claims = core.world.claims(&pod.subject(Some(name)), runtime);
        let needs = plan::reply_needs(&claims, runtime, &core.world);
        let levels = running.map_or(&[][..], |id| core.levels(id));
        let mut survey = self.survey(
            levels,
            needs.iter().map(|(key, value)| (key, Some(value))),
            &core.world.node,
            &Depth::Own,
        );
        if let Some(path) = &pod.path {
            survey.parent =
                self.read_with_companions(path.as_str(), needs.iter().map(|(key, _)| key));
        }
        let unit = running.and_then(|id| core.ledger.unit(id));
        Some(plan::reply(asked, &claims, runtime, unit, &survey, core.pass(now(), false)))
    }

    fn advance(
        &self,
        core: &mut Core,
        stage: Stage,
        fact: &ContainerFact,
        now: Time,
    ) -> Result<Answer, Refusal> {
        let ContainerFact { id, resources, .. } = fact;
        let mut answer = Answer::default();
        let is_known = core.ledger.container(id.as_str()).is_some();
        if !is_known && core.ledger.ended(id.as_str()).is_some() && stage != Stage::Starting {
            return Ok(answer);
        }
        if !is_known && !core.adopt(fact, stage, now)? {
            self.metrics.late_container();
        }
        let unit_id = UnitId::Container(id.clone());
        let container = core.ledger.edit_container(id).ok_or(Refusal::NoPod)?;
        let resources = resources.as_ref().filter(|resources| !resources.is_empty());
        // Outside an update, a hook only repeats what the proxy remembers.
        if let Some(resources) =
            resources.filter(|_| stage == Stage::Updating || container.runtime.claims.is_empty())
        {
            let known_refusals = container.runtime.refusals.clone();
            container.runtime.absorb(resources);
            container.runtime.oom_score_adj.get_or_insert(resources.oom_score_adj);
            core.announce_refusals(id, &known_refusals);
        }
        let container = core.ledger.edit_container(id).ok_or(Refusal::NoPod)?;
        let pod_id = UnitId::Pod(container.pod.clone());
        match stage {
            Stage::Starting => container.unit.open(WindowKind::Start, now),
            Stage::Started => {
                container.unit.close(WindowKind::Start, now);
                answer.ready.push(core.wait_for(&unit_id));
            }
            Stage::Stopped => container.stopping = true,
            Stage::Updating => {
                container.unit.open(
                    if resources.is_some() { WindowKind::Update } else { WindowKind::Blind },
                    now,
                );
                if let Some(asked) = resources {
                    let (uid, name, mut runtime) =
                        (container.pod.clone(), container.name.clone(), container.runtime.clone());
                    let reply = self.reply(core, &uid, &name, Some(&unit_id), asked, &mut runtime);
                    answer.resources =
                        reply.map(|reply| reply.resources).filter(|edited| edited != asked);
                    core.ledger.edit_container(id).ok_or(Refusal::NoPod)?.runtime = runtime;
                }
                answer.ready = core.prepare_update(&unit_id, &pod_id, now);
            }
        }
        if matches!(stage, Stage::Starting | Stage::Updating) || !is_known {
            let container = core.ledger.edit_container(id).ok_or(Refusal::NoPod)?;
            plan::remember_carried(&mut container.unit, &container.runtime, &core.world);
            core.resolve(&pod_id);
        }
        core.resolve(&unit_id);
        core.queue.mark(&unit_id).locate(Trigger::Hook).all |= stage != Stage::Stopped;
        Ok(answer)
    }
}

impl Core {
    fn learn_pod(&mut self, fact: &PodFact, now: Time) {
        let id = UnitId::Pod(fact.uid.clone());
        if self.ledger.learn_pod(fact, now) {
            self.resolve_family(&fact.uid);
        }
        if self.levels(&id).is_empty() {
            self.queue.mark(&id).locate(Trigger::Hook);
        }
    }

    pub fn resolve_family(&mut self, uid: &PodUid) {
        for id in self.ledger.family_ids(uid) {
            self.resolve(&id);
        }
    }

    /// Starts to track a container. False if its creation was missed.
    fn adopt(&mut self, fact: &ContainerFact, stage: Stage, now: Time) -> Result<bool, Refusal> {
        let pod = fact.pod.as_ref().ok_or(Refusal::NoPod)?;
        self.learn_pod(pod, now);
        let known = self.ledger.edit_pod(&pod.uid).ok_or(Refusal::NoPod)?;
        if stage == Stage::Stopped {
            // If its directory is not there now, it never will be.
            known.unit.close(WindowKind::Start, now);
        }
        let creation = known.take_creation(&fact.name, fact.attempt);
        let was_announced = creation.is_some() || stage == Stage::Stopped;
        let runtime = creation.map(|creation| creation.runtime).unwrap_or_default();
        let mut container =
            Container::new(fact.id.clone(), pod.uid.clone(), fact.name.clone(), runtime, now);
        if stage == Stage::Started {
            container.unit.open(WindowKind::Start, now);
        }
        self.ledger.add_container(container);
        self.leftovers.retain(|_, name| name.id.as_ref() != Some(&fact.id));
        self.announce_refusals(&fact.id, &crate::setting::Refusals::new());
        self.attribute_kills(now);
        Ok(was_announced)
    }

    /// Refusals of known files show as states of their settings. The rest have no setting.
    fn announce_refusals(&mut self, id: &ContainerId, known: &crate::setting::Refusals) {
        let Some(container) = self.ledger.container(id.as_str()) else { return };
        let new = container.runtime.stray_refusals().filter(|(name, _)| !known.contains_key(*name));
        let messages: Vec<_> = new
            .map(|(_, why)| format!("part of the runtime's request is refused: {why}"))
            .collect();
        for message in messages {
            self.warn(self.ledger.name(&UnitId::Container(id.clone())), message);
        }
    }

    /// A resize rewrites the pod's files too, and fails on a cgroup that is idle or has burst.
    fn prepare_update(
        &mut self,
        container: &UnitId,
        pod: &UnitId,
        now: Time,
    ) -> Vec<oneshot::Receiver<()>> {
        if let Some(unit) = self.ledger.unit_mut(pod).filter(|unit| !unit.wanted.is_empty()) {
            unit.open(WindowKind::Update, now);
            self.ledger.mark_unsaved(pod.clone());
            self.queue.mark(pod).all = true;
        }
        let in_the_way = |id: &&UnitId| {
            let unit = self.ledger.unit(id);
            unit.is_some_and(|unit| {
                [File::CpuIdle, File::CpuBurst, File::CfsBurst]
                    .into_iter()
                    .any(|file| unit.cares_about(file))
            })
        };
        let waited: Vec<_> = [container, pod].into_iter().filter(in_the_way).collect();
        waited.into_iter().map(|id| self.wait_for(id)).collect()
    }

    fn wait_for(&mut self, id: &UnitId) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.queue.mark(id).waiters.push(sender);
        receiver
    }

    /// The hook may be late, or for an old sandbox, so it only prompts a check.
    fn pod_stopped(&mut self, uid: &PodUid, now: Time) {
        for id in self.ledger.family_ids(uid) {
            let is_starting =
                self.ledger.unit(&id).is_some_and(|unit| unit.is_open(WindowKind::Start, now));
            self.queue.mark(&id).locate(Trigger::Hook).end_if_empty |= !is_starting;
        }
    }
}
