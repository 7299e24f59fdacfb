//! The work queue and the timers. This module does no I/O, and the caller passes in the time.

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

/// How long rejected work stays pending before it is retried.
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long postponed work lets other work go first. After that it asks for a seat like any other.
const MAX_POSTPONEMENT: Duration = Duration::from_secs(1);

/// A queue that hands out keyed work and admin commands in a fair order. New work for a waiting key
/// is merged into its pending work. A key is never handed out twice at once, and is never dropped.
#[derive(Debug)]
pub struct Queue<K, W> {
    waiting: HashMap<K, (W, KeyState)>,
    running: HashMap<K, Option<Seat>>,
    /// The keys that were enqueued since the last [`Self::sort`].
    arrivals: Vec<K>,
    hooks: VecDeque<K>,
    seated: VecDeque<(K, Seat)>,
    /// The postponed keys with their deadlines, the oldest first.
    postponed: VecDeque<(K, Time)>,
    rejected: Vec<K>,
    /// The rejected keys, grouped by class and namespace, with the oldest first.
    backlogs: BTreeMap<(Class, String), VecDeque<K>>,
    is_retrying: bool,
    scheduler: Scheduler<Ticket<K>>,
}

/// How far a waiting key has come on its way to a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum KeyState {
    #[default]
    Unplaced,
    Postponed,
    Queued(Class),
    Rejected(Class),
    Ready,
}

#[derive(Debug)]
enum Ticket<K> {
    Key(K),
    /// An admin command, with its verb, its namespace and the channel on which it gets its seat.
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
            postponed: VecDeque::new(),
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
        let (work, state) = self.waiting.entry(key.clone()).or_default();
        if *state == KeyState::Postponed {
            *state = KeyState::Unplaced;
        }
        work
    }

    /// Returns the key's work to add to, and lets all other work go first. The postponement ends
    /// as soon as the key is enqueued, and does not begin if the key already has work.
    pub fn postpone(&mut self, key: &K, now: Time) -> &mut W {
        if self.waiting.contains_key(key) {
            return self.enqueue(key);
        }
        self.postponed.push_back((key.clone(), now + MAX_POSTPONEMENT));
        &mut self.waiting.entry(key.clone()).or_insert((W::default(), KeyState::Postponed)).0
    }

    pub fn waiting(&self, key: &K) -> Option<&W> {
        self.waiting.get(key).map(|(work, _)| work)
    }

    pub fn needs_sorting(&self) -> bool {
        self.is_retrying
            || !self.arrivals.is_empty()
            || !self.postponed.is_empty()
            || !self.scheduler.admissions.is_empty()
    }

    /// Places the newly enqueued keys, and moves up those that have become more urgent. Returns
    /// when [`Self::retry`] is due, if this call has set a new deadline.
    pub fn sort<'a>(
        &mut self,
        describe: impl Fn(&K, &W) -> Request<'a>,
        now: Time,
    ) -> Option<Time> {
        self.apply_admissions(now);
        let mut due = None;
        if std::mem::take(&mut self.is_retrying) {
            for (group, mut backlog) in std::mem::take(&mut self.backlogs) {
                // Stop at the first rejection. The remaining keys would be rejected too, at a cost
                // that grows with the backlog.
                let rejections = self.rejected.len();
                while self.rejected.len() == rejections
                    && let Some(key) = backlog.pop_front()
                {
                    if let Some((_, state @ KeyState::Rejected(_))) = self.waiting.get_mut(&key) {
                        *state = KeyState::Unplaced;
                        due = due.or(self.place(key, &describe, now));
                    }
                }
                self.rejected.drain(rejections..).for_each(|key| backlog.push_front(key));
                if !backlog.is_empty() {
                    self.backlogs.insert(group, backlog);
                }
            }
        }
        for key in std::mem::take(&mut self.arrivals) {
            due = due.or(self.place(key, &describe, now));
        }
        while let Some(key) = self.end_postponement(now) {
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
        if self.backlogs.is_empty() { due } else { Some(now + RETRY_DELAY) }
    }

    /// Returns the oldest postponed key if its time is up, or if no other work waits.
    fn end_postponement(&mut self, now: Time) -> Option<K> {
        let is_idle = !self.has_ready() && !self.is_backed_up();
        let (key, _) = self.postponed.pop_front_if(|(_, deadline)| is_idle || *deadline <= now)?;
        if let Some((_, state @ KeyState::Postponed)) = self.waiting.get_mut(&key) {
            *state = KeyState::Unplaced;
        }
        Some(key)
    }

    /// Passes a key to the scheduler, unless it is a hook's and can run at once. If the key has to
    /// wait for a seat, returns the deadline of that wait.
    fn place<'a>(
        &mut self,
        key: K,
        describe: impl Fn(&K, &W) -> Request<'a>,
        now: Time,
    ) -> Option<Time> {
        if self.running.contains_key(&key) {
            return None;
        }
        let (work, state) = self.waiting.get_mut(&key)?;
        let request = describe(&key, work);
        match *state {
            KeyState::Ready | KeyState::Postponed => return None,
            KeyState::Queued(class) | KeyState::Rejected(class) if class <= request.class => {
                return None;
            }
            KeyState::Queued(_) => drop(
                self.scheduler
                    .remove(|ticket| matches!(ticket, Ticket::Key(other) if *other == key)),
            ),
            KeyState::Rejected(_) | KeyState::Unplaced => {}
        }
        if request.class == Class::Hook {
            *state = KeyState::Ready;
            self.hooks.push_back(key);
            return None;
        }
        *state = KeyState::Queued(request.class);
        let deadline = self.scheduler.arrive(Ticket::Key(key), &request, now);
        self.apply_admissions(now);
        deadline
    }

    /// Gives the work that the scheduler has admitted its seat, and records what it has rejected.
    fn apply_admissions(&mut self, now: Time) {
        while !self.scheduler.admissions.is_empty() {
            for admission in std::mem::take(&mut self.scheduler.admissions) {
                match admission {
                    (Ticket::Key(key), admission) => {
                        let Some((_, state)) = self.waiting.get_mut(&key) else { continue };
                        let KeyState::Queued(class) = *state else { continue };
                        if let Ok(seat) = admission {
                            *state = KeyState::Ready;
                            self.seated.push_back((key, seat));
                        } else {
                            *state = KeyState::Rejected(class);
                            self.rejected.push(key);
                        }
                    }
                    (Ticket::Command(.., sender), admission) => {
                        if let Err(Ok(unused_seat)) = sender.send(admission) {
                            self.scheduler.finish(unused_seat, now);
                        }
                    }
                }
            }
        }
    }

    /// Rejects work that has waited too long, and has the next [`Self::sort`] retry rejected work.
    /// Returns when this is due again.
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

    /// Replaces the flow schemas and priority levels. Work that is queued for a seat is classified
    /// again.
    pub fn configure(&mut self, flows: Flows, now: Time) {
        if flows == *self.scheduler.flows() {
            return;
        }
        for ticket in self.scheduler.configure(flows) {
            match ticket {
                Ticket::Key(key) => {
                    self.waiting.entry(key.clone()).or_default().1 = KeyState::Unplaced;
                    self.arrivals.push(key);
                }
                Ticket::Command(verb, namespace, sender) => {
                    _ = self.command(verb, namespace, sender, now)
                }
            }
        }
    }

    /// Takes the next key that is ready, with its work. Call [`Self::done`] afterwards.
    pub fn take(&mut self) -> Option<(K, W)> {
        let hook = self.hooks.pop_front().map(|key| (key, None));
        let (key, seat) =
            hook.or_else(|| self.seated.pop_front().map(|(key, seat)| (key, Some(seat))))?;
        let (work, _) = self.waiting.remove(&key)?;
        self.running.insert(key.clone(), seat);
        Some((key, work))
    }

    /// Takes the work that has come for a running key, so that the same run can do it too.
    pub fn take_next_work(&mut self, key: &K) -> Option<W> {
        self.running.get(key)?;
        self.waiting.remove(key).map(|(work, _)| work)
    }

    /// Marks a key that has no work as running, so that no worker starts on it. If this returns
    /// true, call [`Self::done`] afterwards.
    pub fn reserve(&mut self, key: &K) -> bool {
        let is_free = !self.waiting.contains_key(key) && !self.running.contains_key(key);
        if is_free {
            self.running.insert(key.clone(), None);
        }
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

    /// Whether no key is waiting or running.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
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

    /// Returns the level and the waiting time of the queued work that got a seat since the last
    /// call.
    pub fn take_waits(&mut self) -> Vec<(Arc<str>, Duration)> {
        std::mem::take(&mut self.scheduler.waits)
    }
}
