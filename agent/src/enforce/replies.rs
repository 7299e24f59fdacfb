//! The edits that we make to the runtime's requests.

use cgwarden_model::{
    identity::{ContainerId, ManagedId, PodUid},
    policy::Inject,
    setting::{Resources, State},
};

use super::{Answer, Refusal, Shared, core::Core, now, survey::Depth};
use crate::{
    ledger::{Creation, Runtime, Via},
    plan::{self, Reply},
};

impl Shared {
    fn may_edit(&self, via: Via) -> bool {
        via == Via::Proxy || !self.config.nri_direct_only
    }

    pub(super) fn create(
        &self,
        core: &mut Core,
        via: Via,
        uid: &PodUid,
        mut creation: Creation,
        asked: &Resources,
    ) -> Result<Answer, Refusal> {
        let pod = core.ledger.edit_pod(uid).ok_or(Refusal::NoPod)?;
        // The proxy is asked first, and only one of the two may adjust a container.
        if creation.id.as_ref().is_some_and(|id| pod.identify(&creation.name, id)) {
            return Ok(Answer::default());
        }
        creation.runtime.absorb(asked);
        let is_paused = core.world.pause.is_some() || pod.is_paused(Some(&creation.name));
        core.end_resized(uid, &creation.name, &creation.runtime.claims);
        let mut edited = creation.runtime.clone();
        let Reply { mut resources, unmet } = self
            .reply(core, uid, &creation.name, None, (via, asked), &mut edited)
            .ok_or(Refusal::NoPod)?;

        let pod = core.ledger.edit_pod(uid).ok_or(Refusal::NoPod)?;
        let subject = pod.subject(Some(&creation.name));
        let failing =
            core.world.enforcing(&subject).filter(|policy| policy.fails_in(&pod.namespace));
        let failing: Vec<_> = failing.map(|policy| policy.manager()).collect();
        let fatal = unmet.iter().filter(|(manager, _, status)| {
            failing.contains(manager) && status.state != State::Ineffective
        });
        let fatal: Vec<_> = fatal
            .map(|(manager, key, status)| format!("{manager} cannot be met: {key} is {status}"))
            .collect();
        if !fatal.is_empty() && !is_paused {
            return Err(Refusal::PolicyUnmet(fatal.join("; ")));
        }

        let mut inject = Inject::default();
        if self.may_edit(via) && !is_paused {
            let score = core.world.oom_score_adj(&subject).map(|(_, score)| score);
            resources.oom_score_adj = score.unwrap_or(resources.oom_score_adj);
            (inject, creation.runtime) = (core.world.injection(&subject), edited);
            creation.runtime.has_additions =
                score.is_some() || !inject.env.is_empty() || !inject.annotations.is_empty();
        } else {
            resources.clone_from(asked);
        }
        creation.runtime.oom_score_adj = Some(resources.oom_score_adj);
        pod.expect(creation);
        // On v1 the pod's quota may have to grow before the runtime can make this container.
        let pod = ManagedId::Pod(uid.clone());
        let ready = core
            .resolve(&pod, "a container started")
            .then(|| core.wait_for(&pod))
            .into_iter()
            .collect();
        Ok(Answer { resources: Some(resources).filter(|edited| edited != asked), inject, ready })
    }

    /// The request with our edits, if there are any.
    pub(super) fn edit_update(
        &self,
        core: &mut Core,
        via: Via,
        id: &ContainerId,
        asked: &Resources,
    ) -> Option<Resources> {
        let container = core.ledger.container(id.as_str()).filter(|_| self.may_edit(via))?;
        let (running, mut runtime) = (ManagedId::Container(id.clone()), container.runtime.clone());
        let reply = self.reply(
            core,
            &container.pod,
            &container.name,
            Some(&running),
            (via, asked),
            &mut runtime,
        )?;
        core.ledger.edit_container(id)?.runtime = runtime;
        Some(reply.resources).filter(|edited| edited != asked)
    }

    /// Reads the few files that the reply depends on, if a policy edits it at all. No read of a
    /// cgroup file waits for reclaim, so the lock can stay held.
    fn reply(
        &self,
        core: &Core,
        uid: &PodUid,
        name: &str,
        running: Option<&ManagedId>,
        asked: (Via, &Resources),
        runtime: &mut Runtime,
    ) -> Option<Reply> {
        let pod = core.ledger.pod(uid)?;
        let container = running.and_then(|id| core.ledger.family(id)?.1);
        let subject = container.map_or_else(|| pod.subject(Some(name)), |_| pod.running(container));
        let claims =
            core.world.container_claims(&subject, runtime, core.ledger.local(pod, container));
        let needs = plan::reply_needs(&claims, runtime, &core.world);
        let levels = running.map_or(&[][..], |id| core.levels(id));
        let mut survey = self.tree.survey(
            levels,
            needs.iter().map(|(key, value)| (key, Some(value))),
            &core.world.node,
            &Depth::Own,
        );
        if let Some(path) = &pod.path {
            survey.parent = self
                .tree
                .near(path.as_str())
                .read_with_companions(path.as_str(), needs.iter().map(|(key, _)| key));
        }
        let unit = running.and_then(|id| core.ledger.unit(id));
        Some(plan::reply(asked, &claims, runtime, unit, &survey, core.pass(now(), false)))
    }
}
