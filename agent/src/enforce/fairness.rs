//! What kind of request each piece of work is, and commands' turns.

use cgwarden_model::{
    event::Trigger,
    identity::ManagedId,
    policy::flow::{Class, Request},
};
use tokio::sync::oneshot;

use super::{
    Engine,
    core::{Alarm, Core, Work},
    now,
};
use crate::queue::Rejection;

impl Engine {
    /// Runs a command once its level has a seat, off the thread that answers hooks.
    ///
    /// The seat is only given back if this is awaited to its end.
    pub async fn in_turn<T: Send + 'static>(
        self,
        verb: &'static str,
        namespace: Option<String>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, Rejection> {
        let (sender, verdict) = oneshot::channel();
        {
            let mut core = self.0.lock();
            if let Some(due) = core.queue.command(verb, namespace, sender, now()) {
                core.timers.set_by(Alarm::Queue, due);
            }
        }
        let seat = verdict.await.unwrap_or(Err(Rejection::TimeOut))?;
        let run = move || {
            let result = work(&self);
            self.0.lock().queue.finish(seat, now());
            result
        };
        // It only fails to run when the agent is stopping.
        tokio::task::spawn_blocking(run).await.map_err(|_| Rejection::TimeOut)
    }
}

impl Work {
    fn class(&self) -> Class {
        match self.locate {
            _ if !self.waiters.is_empty() => Class::Hook,
            Some(Trigger::Hook) => Class::Hook,
            None | Some(Trigger::Sweep) if self.all && self.written.is_empty() => Class::Rollout,
            _ => Class::Repair,
        }
    }
}

impl Core {
    pub fn sort_queue(&mut self) {
        if !self.queue.needs_sorting() {
            return;
        }
        let describe = |id: &ManagedId, work: &Work| {
            let (class, pod) = (work.class(), self.ledger.family(id).map(|(pod, _)| pod));
            let account = pod.and_then(|pod| pod.spec.as_ref()?.service_account.as_deref());
            Request {
                class,
                verb: if class == Class::Rollout { "patch" } else { "update" },
                namespace: Some(pod.map_or("", |pod| &pod.namespace)),
                service_account: Some(account.unwrap_or("default")),
            }
        };
        if let Some(due) = self.queue.sort(describe, now()) {
            self.timers.set_by(Alarm::Queue, due);
        }
    }
}
