//! Edits the resources in a reply to the runtime.
//!
//! A value that the runtime cannot write fails the pod. So a reply only has values that were checked
//! against this node and the guard. Every other value is left to a direct write, which can fail safely.
//!
//! Kubelet copies the runtime's weight and limits into the pod's status, where the scheduler and
//! quotas count them. So the weight, and a limit above kubelet's, are written directly too.

use cgwarden_model::{
    policy::Manager,
    setting::{
        Bandwidth, Curve, File, IdSet, Key, Limit, Node, Reading, Resources, Settings, State,
        Status, Value, v1,
    },
};

use super::{
    guard,
    observed::Observed,
    target::{blocks_runtime, starves_start},
};
use crate::ledger::{DesiredSettings, RuntimeValues, Via};

/// The files that a reply may add to `unified`. The runtime resends that map
/// for the container's whole life, so a line for a device that later goes would fail every update.
const SAFE_UNIFIED: [File; 7] = [
    File::MemoryMin,
    File::MemoryLow,
    File::MemoryHigh,
    File::SwapHigh,
    File::SwapMax,
    File::OomGroup,
    File::PidsMax,
];

/// A snapshot of what a reply depends on, so that it can be made without the engine's lock.
#[derive(Debug)]
pub struct ReplyInput {
    pub via: Via,
    pub request: Resources,
    /// The container's desired values, by cgroup v2 name.
    pub desired: DesiredSettings,
    pub runtime: RuntimeValues,
    /// The last verified values of a running container. This is `None` at its creation.
    pub in_force: Option<Settings>,
    /// Whether the runtime is CRI-O, which fails an update whose memory limit is below the usage,
    /// page cache included.
    pub is_cri_o: bool,
}

#[derive(Debug)]
pub struct Reply {
    /// The edited request.
    pub resources: Resources,
    /// The runtime's values, with a note of each edit.
    pub runtime: RuntimeValues,
    /// The claims that cannot be met on this node.
    pub unmet: Vec<(Manager, Key, Status)>,
}

/// Returns the values that the reply should have and the request may lack, by cgroup v2 name.
fn edits(ReplyInput { desired, runtime, .. }: &ReplyInput) -> Settings {
    // An edit that nothing claims any more stays in the runtime's copy until it is overwritten.
    let mut edits: Settings =
        runtime.replied.keys().map(|key| (key.clone(), key.default_value())).collect();
    for (key, winner) in desired.iter().filter_map(|(key, one)| Some((key, one.winner.as_ref()?))) {
        if winner.manager != Manager::Runtime || edits.contains_key(key) {
            edits.insert(key.clone(), winner.value.or(&key.default_value()));
        }
    }
    edits
}

/// Returns the value that a reply has for a desired one, so that the pod's status never shows more
/// than kubelet has asked for. `None` leaves the request as it is.
fn within_request(key: &Key, value: &Value, runtime: &RuntimeValues) -> Option<Value> {
    let requested = runtime.requested.get(key);
    let rate = |value: &Value| value.bandwidth().map(Bandwidth::rate);
    match key.file {
        // An earlier release may have replied with a weight.
        File::CpuWeight => requested.filter(|_| runtime.replied.contains_key(key)).cloned(),
        File::CpuMax if requested.is_some_and(|own| rate(value) > rate(own)) => requested.cloned(),
        File::MemoryMax => {
            // The runtime writes an earlier reply's limit again unless a reply replaces it.
            let own = requested
                .or(runtime.replied.get(key).filter(|_| value.limit() == Some(Limit::Max)));
            match own {
                Some(own) if value.limit() > own.limit() => Some(own.clone()),
                _ => Some(value.clone()).filter(|value| value.limit() != Some(Limit::Max)),
            }
        }
        _ => Some(value.clone()),
    }
}

/// Returns the files that must be read before [`reply`], each with its coming value. A container
/// that nothing claims usually needs none.
pub fn reply_needs(input: &ReplyInput, node: &Node) -> Vec<(Key, Value)> {
    let (mut values, runtime) = (edits(input), &input.runtime);
    if let Some(desired) = values.get_mut(&File::MemoryMax.into())
        && let Some(sent) = within_request(&File::MemoryMax.into(), desired, runtime)
    {
        *desired = sent;
    }
    for (key, value) in &runtime.requested {
        let bounded = matches!(key.file, File::Cpus | File::Mems) && node.is_v1(key.file);
        if bounded || !values.is_empty() && matches!(key.file, File::MemoryMax | File::SwapMax) {
            values.entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
    values
        .iter()
        .flat_map(|(key, value)| v1::to_v1(key, value, &values, node).unwrap_or_default())
        .collect()
}

/// Edits a request, so that the runtime itself writes the desired values.
pub fn reply(input: &ReplyInput, observed: &Observed, node: &Node, curve: Curve) -> Reply {
    let ReplyInput { via, request, desired, runtime, in_force, is_cri_o } = input;
    let unmet = desired.iter().filter_map(|(key, desired)| {
        let unmet = desired.unmet.as_ref()?;
        Some((unmet.manager.clone(), key.clone(), unmet.status.clone()))
    });
    let reply =
        Reply { resources: request.clone(), runtime: runtime.clone(), unmet: unmet.collect() };
    let (edits, mut decided) = (edits(input), runtime.requested.clone());
    decided.extend(edits.clone());
    let (via, in_force, is_cri_o) = (*via, in_force.as_ref(), *is_cri_o);
    let mut editor =
        Editor { reply, via, is_cri_o, desired, decided, in_force, observed, node, curve };
    for (key, value) in &edits {
        editor.edit(key, value);
    }
    // NRI ignores the sum of memory and swap in a reply, and sets it to the memory limit.
    if via == Via::Proxy {
        editor.fit_swap_total(request);
    }
    editor.fit_v1_sets();
    editor.reply
}

struct Editor<'a> {
    reply: Reply,
    via: Via,
    is_cri_o: bool,
    desired: &'a DesiredSettings,
    /// The value that each setting is to have.
    decided: Settings,
    in_force: Option<&'a Settings>,
    observed: &'a Observed,
    node: &'a Node,
    curve: Curve,
}

impl Editor<'_> {
    fn edit(&mut self, key: &Key, value: &Value) {
        let claim = self.desired.get(key).and_then(|desired| desired.winner.as_ref());
        let sent = within_request(key, value, &self.reply.runtime);
        let force = claim.is_some_and(|claim| claim.force) && sent.as_ref() == Some(value);
        let checked = self.check(key, value).and_then(|()| match &sent {
            Some(sent) if !force || self.is_cri_o => self.ask_guard(key, sent),
            _ => Ok(()),
        });
        let value = match checked {
            Ok(())
                if self.in_force.is_none()
                    && (starves_start(key.file, value) || blocks_runtime(key.file, value)) =>
            {
                None
            }
            Ok(()) => sent,
            Err(status) if status.state == State::Deferred => self.limit_that_spares_usage(key),
            Err(status) => {
                if let Some(claim) = claim
                    && !key.file.is_reservation()
                {
                    self.reply.unmet.push((claim.manager.clone(), key.clone(), status));
                }
                None
            }
        };
        match value {
            Some(value) => self.put(key, value),
            None => match self.reply.runtime.requested.get(key) {
                Some(own) => drop(self.decided.insert(key.clone(), own.clone())),
                None => drop(self.decided.remove(key)),
            },
        }
    }

    /// Checks that this node can take a value.
    fn check(&self, key: &Key, value: &Value) -> Result<(), Status> {
        let node = self.node;
        for (part, value) in v1::to_v1(key, value, &self.decided, node)? {
            if self.observed.parent.get(&part) == Some(&Reading::NoFile) {
                return Err(
                    State::Unsupported.because(format!("the kernel has no {} here", part.file))
                );
            }
            if guard::is_bounded_by_parent(part.file, node) {
                guard::fits_parent_set(&part, &value, self.observed)?;
            }
        }
        match value.bandwidth() {
            // The pod's quota is raised for such a value before that is written directly.
            Some(bandwidth) if node.is_v1(key.file) && !self.raises_pod(key, value) => {
                guard::fits_parent_quota(bandwidth, self.observed)
            }
            _ => Ok(()),
        }
    }

    fn raises_pod(&self, key: &Key, value: &Value) -> bool {
        let claim = self.desired.get(key).and_then(|desired| desired.winner.as_ref());
        claim.is_some_and(|claim| claim.with_pod)
            && within_request(key, value, &self.reply.runtime).as_ref() != Some(value)
    }

    fn ask_guard(&self, key: &Key, value: &Value) -> Result<(), Status> {
        let Some(in_force) = self.in_force else { return Ok(()) };
        for (part, value) in v1::to_v1(key, value, &self.decided, self.node)? {
            guard::spares_usage(&part, &value, self.observed, in_force.get(&part) != Some(&value))?;
            // A direct write reclaims first, which is safer than the runtime's. Kubelet's own limit
            // has to pass unless it would kill, because a higher one shows in the pod's status.
            let is_kubelets = self.reply.runtime.requested.get(key) == Some(&value);
            let total = self.observed.usage.get(&part).map(|usage| Limit::At(usage.total));
            if part.file == File::MemoryMax && !is_kubelets && total > value.limit() {
                return Err(State::Deferred.into());
            }
            // The usage is only read for a limit that comes down. It can grow before CRI-O looks at it.
            let is_lowered =
                matches!(part.file, File::MemoryMax | File::MemoryLimit) && total.is_some();
            if self.is_cri_o && is_lowered && (!is_kubelets || total > value.limit()) {
                return Err(State::Deferred.into());
            }
        }
        Ok(())
    }

    /// Returns the value to send in place of one that the guard has refused. That is the present
    /// one, unless a memory limit can stay out of the pod's status.
    fn limit_that_spares_usage(&self, key: &Key) -> Option<Value> {
        let (present, requested) = (self.present(key)?, self.reply.runtime.requested.get(key));
        let is_above_request = requested.is_some_and(|own| present.limit() > own.limit());
        if key.file != File::MemoryMax || !is_above_request && present.limit() != Some(Limit::Max) {
            return Some(present);
        }
        match requested {
            Some(own) if self.ask_guard(key, own).is_ok() => return Some(own.clone()),
            None if !self.reply.runtime.replied.contains_key(key) => return None,
            _ => {}
        }
        let file = *v1::files(key.file, self.node).first()?;
        let used = self.observed.usage.get(&file.into())?.total;
        let enough = Limit::new((used + used / 4).next_multiple_of(1 << 20));
        Some(Value::Limit(present.limit().filter(|limit| *limit != Limit::Max).unwrap_or(enough)))
    }

    /// Returns the value that the container has now.
    fn present(&self, key: &Key) -> Option<Value> {
        v1::value_from_files(key, self.node, |file| {
            self.observed.found(&key.in_file(file)).cloned()
        })
    }

    /// Puts a value in the field of the reply that carries it, if there is one.
    fn put(&mut self, key: &Key, value: Value) {
        self.decided.insert(key.clone(), value.clone());
        let is_v1 = self.node.is_v1(key.file);
        let resources = &mut self.reply.resources;
        let name = key.file.to_string();
        let exists = self.observed.parent.get(key).is_some_and(|reading| reading.value().is_some());
        // A unified key overrides the typed field, so one that kubelet sent is answered too.
        let in_unified = self.node.v1.is_empty()
            && key.line.is_none()
            && !matches!(key.file, File::CpuIdle | File::CpuBurst)
            && (resources.unified.contains_key(&name)
                || exists && SAFE_UNIFIED.contains(&key.file));
        if in_unified {
            resources.unified.insert(name, key.print(&value, self.curve));
        }
        let sent = match (key.file, &value) {
            (File::CpuWeight, Value::Shares(shares)) if !in_unified => {
                resources.cpu_shares = shares.cast_signed();
                value
            }
            (File::CpuMax, Value::Bandwidth(bandwidth)) => {
                resources.cpu_quota =
                    bandwidth.quota.and_then(Limit::amount).map_or(-1, u64::cast_signed);
                resources.cpu_period =
                    bandwidth.period.map_or(resources.cpu_period, u64::cast_signed);
                value
            }
            // A limit of 0 cannot be sent, because the runtime reads it as "not given".
            (File::MemoryMax, Value::Limit(limit)) if *limit != Limit::At(0) => {
                resources.memory = bytes(*limit);
                value
            }
            (File::Cpus | File::Mems, Value::Ids(ids)) => {
                *(if key.file == File::Cpus { &mut resources.cpus } else { &mut resources.mems }) =
                    ids.to_string();
                if ids.is_empty() {
                    // To the runtime "" means unchanged, so it goes on writing the old edit.
                    return;
                }
                value
            }
            (File::SwapMax, _) if is_v1 && self.via == Via::Proxy => value,
            _ if in_unified => value,
            _ => return,
        };
        self.reply.runtime.note_reply(key, sent);
    }

    /// A runtime refuses a sum of memory and swap that is below the memory limit.
    fn fit_swap_total(&mut self, request: &Resources) {
        let swap_key = Key::from(File::SwapMax);
        let resources = &mut self.reply.resources;
        let is_ours = request.memory_and_swap == self.reply.runtime.replied_swap_total;
        let outdated =
            request.memory_and_swap > 0 && (resources.memory != request.memory || is_ours);
        let carries_swap =
            self.node.is_v1(File::SwapMax) && self.reply.runtime.replied.contains_key(&swap_key);
        if resources.memory > 0 && (outdated || carries_swap) {
            let swap = self.decided.get(&swap_key).and_then(Value::limit).map_or(0, bytes);
            resources.memory_and_swap = resources.memory.saturating_add(swap);
            self.reply.runtime.replied_swap_total = resources.memory_and_swap;
        }
    }

    /// On v1 a container with a cpuset outside its pod's cannot start, whoever asked for it.
    fn fit_v1_sets(&mut self) {
        let Resources { cpus, mems, .. } = &mut self.reply.resources;
        for (file, text) in [(File::Cpus, cpus), (File::Mems, mems)] {
            let parent =
                self.observed.parent.get(&file.into()).and_then(|reading| reading.value()?.ids());
            if let (Some(parent), Ok(ids)) = (parent, text.parse::<IdSet>())
                && self.node.is_v1(file)
                && !ids.is_subset(parent)
            {
                let inside = ids.intersection(parent);
                *text = inside.to_string();
                self.reply.runtime.replied.insert(file.into(), Value::Ids(inside));
            }
        }
    }
}

/// The proxy ignores -1 in a memory field, so "no limit" goes as a number that none will reach.
fn bytes(limit: Limit) -> i64 {
    limit.amount().unwrap_or(Limit::ENDLESS).cast_signed()
}
