//! `cgwarden rollout status`.

use cgwarden_proto::admin::{Rollout, RolloutsResponse};

use crate::{
    engine::{Engine, state::State},
    gate::Wait,
};

pub fn status(engine: &Engine) -> RolloutsResponse {
    engine.update(|State { ledger, context, journal, rollouts, .. }, now| {
        rollouts.advance_all(ledger, context, journal, now);
        let pods = rollouts.iter().filter_map(|(uid, progress)| {
            let pod = ledger.pod(uid)?;
            Some(Rollout {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                policy: progress.step.policy.as_deref().map(Into::into),
                stage: progress.step.phase.name().into(),
                rule: progress.wait.as_ref().map(Wait::name),
                reason: rollouts.reason(progress),
                since: engine.clock().date(progress.since),
            })
        });
        let mut pods: Vec<_> = pods.collect();
        pods.sort_by(|a, b| (&a.namespace, &a.pod).cmp(&(&b.namespace, &b.pod)));
        let scope = if context.connections().kubernetes { "cluster" } else { "node" };
        RolloutsResponse { scope: scope.into(), pods }
    })
}
