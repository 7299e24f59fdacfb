//! What to look at, and when. No I/O; the clock is passed in.

mod dealer;
mod flows;
mod level;
mod scheduler;
#[cfg(test)]
mod tests;
mod timers;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use tokio::sync::oneshot;

use self::scheduler::Scheduler;
pub use self::{
    flows::Flows,
    scheduler::{Rejection, Seat, Tally},
    timers::Timers,
};
use cgwarden_model::policy::flow::{Class, Request};

use crate::clock::Time;

/// How long rejected work stays dirty before it asks again.
const RETRY: Duration = Duration::from_millis(50);

/// Work by key, and commands, in a fair order. Work for a waiting key is merged into what waits,
/// no key is handed out twice at once, and none is ever dropped.
#[derive(Debug)]
pub struct Queue<K, W> {
    waiting: HashMap<K, (W, Spot)>,
    running: HashMap<K, Option<Seat>>,
    /// The keys that were marked since the last [`Self::sort`].
    arrivals: Vec<K>,
    hooks: VecDeque<K>,
    seated: VecDeque<(K, Seat)>,
    rejected: Vec<K>,
    /// Those, once they are sorted by class and namespace. The oldest first.
    backlogs: BTreeMap<(Class, String), VecDeque<K>>,
    is_retrying: bool,
    scheduler: Scheduler<Ticket<K>>,
}

/// Where a waiting key is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Spot {
    #[default]
    Nowhere,
    Queued(Class),
    Rejected(Class),
    Ready,
}

#[derive(Debug)]
enum Ticket<K> {
    Key(K),
    /// With its verb and namespace.
    Command(&'static str, Option<String>, oneshot::Sender<Result<Seat, Rejection>>),
}

impl<K: Clone + Eq + Hash, W: Default> Queue<K, W> {
    pub fn new(flows: Flows) -> Self {
        Self {
            waiting: HashMap::new(),
            running: HashMap::new(),
            arrivals: Vec::new(),
            hooks: VecDeque::new(),
            seated: VecDeque::new(),
            rejected: Vec::new(),
            backlogs: BTreeMap::new(),
            is_retrying: false,
            scheduler: Scheduler::new(flows),
        }
    }

    /// Returns the key's work to add to. It gets its place at the next [`Self::sort`].
    pub fn enqueue(&mut self, key: &K) -> &mut W {
        if self.arrivals.last() != Some(key) {
            self.arrivals.push(key.clone());
        }
        &mut self.waiting.entry(key.clone()).or_default().0
    }

    pub fn waiting(&self, key: &K) -> Option<&W> {
        self.waiting.get(key).map(|(work, _)| work)
    }

    pub fn needs_sorting(&self) -> bool {
        self.is_retrying || !self.arrivals.is_empty() || !self.scheduler.verdicts.is_empty()
    }

    /// Places what was marked, and moves up what has become more urgent. Returns when
    /// [`Self::retry`] is due, if that is news.
    pub fn sort<'a>(
        &mut self,
        describe: impl Fn(&K, &W) -> Request<'a>,
        now: Time,
    ) -> Option<Time> {
        self.apply_verdicts(now);
        let mut due = None;
        if std::mem::take(&mut self.is_retrying) {
            for (group, mut backlog) in std::mem::take(&mut self.backlogs) {
                // After one rejection the rest would only get the same, at a cost that grows with the backlog.
                let rejections = self.rejected.len();
                while self.rejected.len() == rejections
                    && let Some(key) = backlog.pop_front()
                {
                    if let Some((_, spot @ Spot::Rejected(_))) = self.waiting.get_mut(&key) {
                        *spot = Spot::Nowhere;
                        due = due.or(self.place(key, &describe, now));
                    }
                }
                self.rejected.drain(rejections..).for_each(|key| backlog.push_front(key));
                self.backlogs.extend((!backlog.is_empty()).then_some((group, backlog)));
            }
        }
        for key in std::mem::take(&mut self.arrivals) {
            due = due.or(self.place(key, &describe, now));
        }
        for key in std::mem::take(&mut self.rejected) {
            let Some(request) = self.waiting(&key).map(|work| describe(&key, work)) else {
                continue;
            };
            self.backlogs
                .entry((request.class, request.namespace.unwrap_or_default().into()))
                .or_default()
                .push_back(key);
        }
        (!self.backlogs.is_empty()).then_some(now + RETRY).or(due)
    }

    /// If the key has to wait, returns until when it may.
    fn place<'a>(
        &mut self,
        key: K,
        describe: impl Fn(&K, &W) -> Request<'a>,
        now: Time,
    ) -> Option<Time> {
        let (work, spot) =
            self.waiting.get_mut(&key).filter(|_| !self.running.contains_key(&key))?;
        let request = describe(&key, work);
        match *spot {
            Spot::Ready => return None,
            Spot::Queued(class) | Spot::Rejected(class) if class <= request.class => return None,
            Spot::Queued(_) => drop(
                self.scheduler
                    .remove(|ticket| matches!(ticket, Ticket::Key(other) if *other == key)),
            ),
            Spot::Rejected(_) | Spot::Nowhere => {}
        }
        if request.class == Class::Hook {
            *spot = Spot::Ready;
            self.hooks.push_back(key);
            return None;
        }
        *spot = Spot::Queued(request.class);
        let limit = self.scheduler.arrive(Ticket::Key(key), &request, now);
        self.apply_verdicts(now);
        limit
    }

    /// Acts on the scheduler's verdicts.
    fn apply_verdicts(&mut self, now: Time) {
        while !self.scheduler.verdicts.is_empty() {
            for verdict in std::mem::take(&mut self.scheduler.verdicts) {
                match verdict {
                    (Ticket::Key(key), verdict) => {
                        let Some((_, spot)) = self.waiting.get_mut(&key) else { continue };
                        let Spot::Queued(class) = *spot else { continue };
                        if let Ok(seat) = verdict {
                            *spot = Spot::Ready;
                            self.seated.push_back((key, seat));
                        } else {
                            *spot = Spot::Rejected(class);
                            self.rejected.push(key);
                        }
                    }
                    (Ticket::Command(.., sender), verdict) => {
                        if let Err(Ok(unwanted)) = sender.send(verdict) {
                            self.scheduler.finish(unwanted, now);
                        }
                    }
                }
            }
        }
    }

    /// Ends the waits that are too long, and lets rejected work ask again. Returns when it is next due.
    pub fn retry(&mut self, now: Time) -> Option<Time> {
        self.is_retrying = true;
        self.scheduler.expire(now)
    }

    /// Asks for a seat for a command. Returns when [`Self::retry`] is due, if it has to wait.
    pub fn command(
        &mut self,
        verb: &'static str,
        namespace: Option<String>,
        sender: oneshot::Sender<Result<Seat, Rejection>>,
        now: Time,
    ) -> Option<Time> {
        let named = namespace.clone();
        let request = Request {
            class: Class::Admin,
            verb,
            namespace: named.as_deref(),
            service_account: None,
        };
        self.scheduler.arrive(Ticket::Command(verb, namespace, sender), &request, now)
    }

    pub fn finish(&mut self, seat: Seat, now: Time) {
        self.scheduler.finish(seat, now);
    }

    /// What is waiting starts over under the new schemas and levels.
    pub fn configure(&mut self, flows: Flows, now: Time) {
        if flows == *self.scheduler.flows() {
            return;
        }
        for ticket in self.scheduler.configure(flows) {
            match ticket {
                Ticket::Key(key) => {
                    self.waiting.entry(key.clone()).or_default().1 = Spot::Nowhere;
                    self.arrivals.push(key);
                }
                Ticket::Command(verb, namespace, sender) => {
                    _ = self.command(verb, namespace, sender, now)
                }
            }
        }
    }

    /// Call [`Self::done`] afterwards.
    pub fn take(&mut self) -> Option<(K, W)> {
        let hook = self.hooks.pop_front().map(|key| (key, None));
        let (key, seat) =
            hook.or_else(|| self.seated.pop_front().map(|(key, seat)| (key, Some(seat))))?;
        let (work, _) = self.waiting.remove(&key)?;
        self.running.insert(key.clone(), seat);
        Some((key, work))
    }

    /// Takes a key that has no work, so that none starts. Call [`Self::done`] afterwards if true.
    pub fn reserve(&mut self, key: &K) -> bool {
        let is_free = !self.waiting.contains_key(key) && !self.running.contains_key(key);
        self.running.extend(is_free.then(|| (key.clone(), None)));
        is_free
    }

    /// Frees the seat of work that is about to block.
    pub fn release_seat(&mut self, key: &K, now: Time) {
        if let Some(seat) = self.running.get_mut(key).and_then(Option::take) {
            self.finish(seat, now);
        }
    }

    pub fn done(&mut self, key: &K, now: Time) {
        self.release_seat(key, now);
        if self.running.remove(key).is_some() && self.waiting.contains_key(key) {
            self.arrivals.push(key.clone());
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.hooks.is_empty() || !self.seated.is_empty()
    }

    pub fn is_backed_up(&self) -> bool {
        self.scheduler.has_waiting()
    }

    pub fn tallies(&self) -> Vec<Tally> {
        self.scheduler.tallies().collect()
    }

    /// How long work has waited since the last call, by level.
    pub fn take_waits(&mut self) -> Vec<(Arc<str>, Duration)> {
        std::mem::take(&mut self.scheduler.waits)
    }
}
