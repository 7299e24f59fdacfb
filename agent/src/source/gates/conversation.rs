//! One request to a webhook about a batch of pods, and the polls that follow it.

use std::time::Duration;

use cgwarden_model::policy::transition::{Poll, Stage, Webhook};
use hyper::Uri;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::client::exchange;
use crate::gate::webhook::{Reply, request};

/// How many characters of a reply's message are kept.
const MAX_MESSAGE_LEN: usize = 256;

/// The result of a webhook for one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// The pod has not been approved yet. The text says why, and includes the webhook's message.
    Waiting(String),
    /// The call failed, so the webhook's `failurePolicy` decides whether the pod passes.
    Failed(String),
}

pub struct Conversation<'a, F> {
    pub webhook: &'a Webhook,
    pub rule: &'a str,
    pub stage: Stage,
    /// The timeout of each HTTP request.
    pub request_timeout: Duration,
    /// The Pod objects of the pods that have not passed yet.
    pub pods: Vec<Value>,
    /// This is called with a pod's name and its verdict as soon as there is one.
    pub on_verdict: F,
}

impl<F: FnMut(&str, Verdict)> Conversation<'_, F> {
    pub async fn run(mut self) {
        if let Err(why) = self.send_request().await {
            self.report_all(&Verdict::Failed(why));
        }
    }

    async fn send_request(&mut self) -> Result<(), String> {
        let trace_id = std::fs::read_to_string("/proc/sys/kernel/random/uuid")
            .map_err(|error| format!("cannot make a traceId: {error}"))?;
        let (endpoint, body) = (
            &self.webhook.endpoint,
            request(trace_id.trim(), self.rule, self.stage, self.webhook, &self.pods),
        );
        let reply = exchange(endpoint, &endpoint.url, Some(&body), self.request_timeout).await?;
        self.handle_reply(&reply, false);
        match reply.task(self.webhook)? {
            Some((poll, url)) => self.poll_task(poll, &url).await,
            None => Ok(()),
        }
    }

    /// Polls the webhook's task until it ends or times out. A poll that fails is retried, and only
    /// counts as a failure if it is the last one before the deadline.
    async fn poll_task(&mut self, poll: &Poll, url: &Uri) -> Result<(), String> {
        let (deadline, mut last_poll) = (Instant::now() + poll.timeout, Ok(()));
        while !self.pods.is_empty() {
            if Instant::now() >= deadline {
                self.report_all(&Verdict::Waiting(format!(
                    "its task did not finish in {}",
                    humantime::format_duration(poll.timeout)
                )));
                return last_poll;
            }
            sleep_until(deadline.min(Instant::now() + poll.interval)).await;
            match exchange(&poll.endpoint, url, None, self.request_timeout.min(poll.timeout)).await
            {
                Ok(reply) => {
                    self.handle_reply(&reply, true);
                    last_poll = Ok(());
                    if reply.stop {
                        break;
                    }
                }
                Err(why) => {
                    self.report_all(&Verdict::Waiting(format!("a poll failed: {why}")));
                    last_poll = Err(why);
                }
            }
        }
        Ok(())
    }

    fn handle_reply(&mut self, reply: &Reply, is_poll: bool) {
        for pod in self.pods.extract_if(.., |pod| reply.passes(name(pod), is_poll)) {
            (self.on_verdict)(name(&pod), Verdict::Passed);
        }
        let message = reply.message.as_ref().filter(|message| !message.is_empty());
        let suffix = message.map(|message| {
            format!(": {}", message.chars().take(MAX_MESSAGE_LEN).collect::<String>())
        });
        self.report_all(&Verdict::Waiting(format!(
            "the webhook has not approved it{}",
            suffix.unwrap_or_default()
        )));
    }

    fn report_all(&mut self, verdict: &Verdict) {
        self.pods.iter().for_each(|pod| (self.on_verdict)(name(pod), verdict.clone()));
    }
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests;
