//! The resources in a reply to the runtime.
//!
//! A value that the runtime cannot write fails the pod. So a reply carries only what was checked
//! against this node and the guard; all else is left to a direct write, which can fail safely.

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Limit, Reading, Resources, Settings, State, Status, Value, v1},
};

use super::{
    Pass, Survey, guard,
    target::{blocks_runtime, starves_start},
};
use crate::ledger::{Runtime, Unit, Via, Wanted, World};

/// The files that go in `unified` without being asked for there. The runtime resends that map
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

#[derive(Debug)]
pub struct Reply {
    /// The request, edited.
    pub resources: Resources,
    /// The claims that cannot be met on this node.
    pub unmet: Vec<(Manager, Key, Status)>,
}

/// The values that the reply should hold and the request may not, by v2 name.
fn edits(claims: &Wanted, runtime: &Runtime, world: &World) -> Settings {
    // An edit that nothing claims any more stays in the runtime's copy until it is overwritten.
    let ended = runtime.carried.keys().map(|key| (key.clone(), key.default_value()));
    let mut edits: Settings = ended.filter(|_| !world.audit).collect();
    for (key, claim) in claims.iter().filter_map(|(key, want)| Some((key, want.claim.as_ref()?))) {
        if claim.manager != Manager::Runtime || edits.contains_key(key) {
            edits.insert(key.clone(), claim.value.or(&key.default_value()));
        }
    }
    edits
}

/// The files, with their coming values, that must be surveyed before [`reply`]. Usually none.
pub fn reply_needs(claims: &Wanted, runtime: &Runtime, world: &World) -> Vec<(Key, Value)> {
    let mut values = edits(claims, runtime, world);
    for (key, value) in &runtime.claims {
        let bounded = matches!(key.file, File::Cpus | File::Mems) && world.node.is_v1(key.file);
        if bounded || !values.is_empty() && matches!(key.file, File::MemoryMax | File::SwapMax) {
            values.entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
    values
        .iter()
        .flat_map(|(key, value)| v1::to_v1(key, value, &values, &world.node).unwrap_or_default())
        .collect()
}

/// Edits a request, and notes in `runtime` what it edited. `running` is `None` at creation.
pub fn reply(
    (via, request): (Via, &Resources),
    claims: &Wanted,
    runtime: &mut Runtime,
    running: Option<&Unit>,
    survey: &Survey,
    pass: Pass<'_>,
) -> Reply {
    let unmet = claims.iter().filter_map(|(key, want)| {
        want.unmet.as_ref().map(|unmet| (unmet.manager.clone(), key.clone(), unmet.status.clone()))
    });
    let reply = Reply { resources: request.clone(), unmet: unmet.collect() };
    if pass.world.audit {
        return reply;
    }
    let edits = edits(claims, runtime, pass.world);
    let mut decided: Settings = runtime.claims.clone();
    decided.extend(edits.clone());
    let mut editor = Editor { reply, via, runtime, claims, decided, running, survey, pass };
    for (key, value) in &edits {
        editor.edit(key, value);
    }
    // NRI drops the sum, and sets it to the limit.
    if via == Via::Proxy {
        editor.fit_swap_total(request);
    }
    editor.fit_v1_sets();
    editor.reply
}

struct Editor<'a> {
    reply: Reply,
    via: Via,
    runtime: &'a mut Runtime,
    claims: &'a Wanted,
    /// The value that each setting is to have.
    decided: Settings,
    running: Option<&'a Unit>,
    survey: &'a Survey,
    pass: Pass<'a>,
}

impl Editor<'_> {
    fn edit(&mut self, key: &Key, value: &Value) {
        let claim = self.claims.get(key).and_then(|want| want.claim.as_ref());
        let value = match self.check(key, value, claim.is_some_and(|claim| claim.force)) {
            Ok(())
                if self.running.is_none()
                    && (starves_start(key.file, value) || blocks_runtime(key.file, value)) =>
            {
                None
            }
            Ok(()) => Some(value.clone()),
            // The limit stays where it is, or the runtime's rewrite would do what the guard forbids.
            Err(status) if status.state == State::Deferred => self.present(key),
            Err(status) => {
                let manager =
                    claim.filter(|_| !key.file.is_reservation()).map(|claim| claim.manager.clone());
                self.reply.unmet.extend(manager.map(|manager| (manager, key.clone(), status)));
                None
            }
        };
        match value {
            Some(value) => self.carry(key, value),
            None => match self.runtime.claims.get(key) {
                Some(own) => drop(self.decided.insert(key.clone(), own.clone())),
                None => drop(self.decided.remove(key)),
            },
        }
    }

    fn check(&self, key: &Key, value: &Value, force: bool) -> Result<(), Status> {
        let node = &self.pass.world.node;
        for (part, value) in v1::to_v1(key, value, &self.decided, node)? {
            if self.survey.parent.get(&part) == Some(&Reading::NoFile) {
                return Err(
                    State::Unsupported.because(format!("the kernel has no {} here", part.file))
                );
            }
            if guard::is_bounded_by_parent(part.file, node) {
                guard::fits_parent_set(&part, &value, self.survey)?;
            }
            if let Some(unit) = self.running.filter(|_| !force) {
                guard::spares_usage(
                    &part,
                    &value,
                    self.survey,
                    unit.settled.get(&part) != Some(&value),
                )?;
            }
        }
        match value.bandwidth().filter(|_| node.is_v1(key.file)) {
            Some(bandwidth) => guard::fits_parent_quota(bandwidth, self.survey),
            None => Ok(()),
        }
    }

    /// What the container has now.
    fn present(&self, key: &Key) -> Option<Value> {
        let file = *v1::files(key.file, &self.pass.world.node).first()?;
        let lifted =
            v1::to_v2(&key.in_file(file), |file| self.survey.found(&key.in_file(file)).cloned());
        lifted.into_iter().find(|(lifted, _)| lifted == key).map(|(_, value)| value)
    }

    fn carry(&mut self, key: &Key, value: Value) {
        self.decided.insert(key.clone(), value.clone());
        let is_v1 = self.pass.world.node.is_v1(key.file);
        let resources = &mut self.reply.resources;
        let name = key.file.to_string();
        let exists = self.survey.parent.get(key).is_some_and(|reading| reading.value().is_some());
        // A unified key overrides the typed field, so one that kubelet sent is answered too.
        let in_unified = self.pass.world.node.v1.is_empty()
            && key.line.is_none()
            && !matches!(key.file, File::CpuIdle | File::CpuBurst)
            && (resources.unified.contains_key(&name)
                || exists && SAFE_UNIFIED.contains(&key.file));
        if in_unified {
            resources.unified.insert(name, key.print(&value, self.pass.curve));
        }
        let sent = match (key.file, &value) {
            (File::CpuWeight, _) if !in_unified => {
                let shares = match value.limit().and_then(Limit::amount) {
                    Some(weight) if !is_v1 => Some(self.pass.curve.shares(weight)),
                    _ => v1::shares(&value),
                };
                let Some(shares) = shares else { return };
                resources.cpu_shares = shares.cast_signed();
                Value::Shares(shares)
            }
            (File::CpuMax, Value::Bandwidth(bandwidth)) => {
                resources.cpu_quota =
                    bandwidth.quota.and_then(Limit::amount).map_or(-1, u64::cast_signed);
                resources.cpu_period =
                    bandwidth.period.map_or(resources.cpu_period, u64::cast_signed);
                value
            }
            // 0 would mean "not given".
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
        self.runtime.carry(key, sent);
    }

    /// A runtime refuses a sum of memory and swap that is below the memory limit.
    fn fit_swap_total(&mut self, request: &Resources) {
        let swap_key = Key::from(File::SwapMax);
        let resources = &mut self.reply.resources;
        let is_ours = request.memory_and_swap == self.runtime.carried_swap_total;
        let outdated =
            request.memory_and_swap > 0 && (resources.memory != request.memory || is_ours);
        let carries_swap = self.pass.world.node.is_v1(File::SwapMax)
            && self.runtime.carried.contains_key(&swap_key);
        if resources.memory > 0 && (outdated || carries_swap) {
            let swap = self.decided.get(&swap_key).and_then(Value::limit).map_or(0, bytes);
            resources.memory_and_swap = resources.memory.saturating_add(swap);
            self.runtime.carried_swap_total = resources.memory_and_swap;
        }
    }

    /// On v1 a container with a cpuset outside its pod's cannot start, whoever asked for it.
    fn fit_v1_sets(&mut self) {
        let Resources { cpus, mems, .. } = &mut self.reply.resources;
        for (file, text) in [(File::Cpus, cpus), (File::Mems, mems)] {
            let parent =
                self.survey.parent.get(&file.into()).and_then(|reading| reading.value()?.ids());
            if let (Some(parent), Ok(ids)) =
                (parent, text.parse::<cgwarden_model::setting::IdSet>())
                && self.pass.world.node.is_v1(file)
                && !ids.is_subset(parent)
            {
                let inside = ids.intersection(parent);
                *text = inside.to_string();
                self.runtime.carried.insert(file.into(), Value::Ids(inside));
            }
        }
    }
}

/// The proxy ignores -1 in a memory field, so "no limit" goes as a number that none will reach.
fn bytes(limit: Limit) -> i64 {
    limit.amount().unwrap_or(Limit::ENDLESS).cast_signed()
}
