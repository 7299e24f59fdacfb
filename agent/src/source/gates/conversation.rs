//! One question to a webhook about a batch of pods, and the polls that follow it.

use std::time::Duration;

use cgwarden_model::policy::transition::{Poll, Stage, Webhook};
use hyper::Uri;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::client::exchange;
use crate::gate::webhook::{Reply, request};

/// Of a reply's message, in characters.
const MAX_MESSAGE_LEN: usize = 256;

/// What is known of one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// With what the webhook said.
    Waiting(String),
    /// The webhook does not work, and its `failurePolicy` decides.
    Failed(String),
}

pub struct Conversation<'a, F> {
    pub webhook: &'a Webhook,
    pub rule: &'a str,
    pub stage: Stage,
    /// Of each exchange.
    pub deadline: Duration,
    /// The Pod objects of those that have not passed.
    pub pods: Vec<Value>,
    /// Is given a pod's name, as soon as there is news of it.
    pub tell: F,
}

impl<F: FnMut(&str, Verdict)> Conversation<'_, F> {
    pub async fn hold(mut self) {
        if let Err(why) = self.ask().await {
            self.tell_all(&Verdict::Failed(why));
        }
    }

    async fn ask(&mut self) -> Result<(), String> {
        let trace_id = std::fs::read_to_string("/proc/sys/kernel/random/uuid")
            .map_err(|error| format!("cannot make a traceId: {error}"))?;
        let (endpoint, body) = (
            &self.webhook.endpoint,
            request(trace_id.trim(), self.rule, self.stage, self.webhook, &self.pods),
        );
        let reply = exchange(endpoint, &endpoint.url, Some(&body), self.deadline).await?;
        self.take(&reply, false);
        match reply.task(self.webhook)? {
            Some((poll, url)) => self.follow(poll, &url).await,
            None => Ok(()),
        }
    }

    /// A poll that fails is tried again. It only counts as a failure if it is the task's last.
    async fn follow(&mut self, poll: &Poll, url: &Uri) -> Result<(), String> {
        let (end, mut last) = (Instant::now() + poll.timeout, Ok(()));
        while !self.pods.is_empty() {
            if Instant::now() >= end {
                self.tell_all(&Verdict::Waiting(format!(
                    "its task did not finish in {}",
                    humantime::format_duration(poll.timeout)
                )));
                return last;
            }
            sleep_until(end.min(Instant::now() + poll.interval)).await;
            match exchange(&poll.endpoint, url, None, self.deadline.min(poll.timeout)).await {
                Ok(reply) => {
                    self.take(&reply, true);
                    last = Ok(());
                    if reply.stop {
                        break;
                    }
                }
                Err(why) => {
                    self.tell_all(&Verdict::Waiting(format!("a poll failed: {why}")));
                    last = Err(why);
                }
            }
        }
        Ok(())
    }

    fn take(&mut self, reply: &Reply, is_poll: bool) {
        for pod in self.pods.extract_if(.., |pod| reply.passes(name(pod), is_poll)) {
            (self.tell)(name(&pod), Verdict::Passed);
        }
        let message = reply.message.as_ref().filter(|message| !message.is_empty());
        let said = message.map(|message| {
            format!(": {}", message.chars().take(MAX_MESSAGE_LEN).collect::<String>())
        });
        self.tell_all(&Verdict::Waiting(format!(
            "the webhook has not approved it{}",
            said.unwrap_or_default()
        )));
    }

    fn tell_all(&mut self, verdict: &Verdict) {
        self.pods.iter().for_each(|pod| (self.tell)(name(pod), verdict.clone()));
    }
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests;
