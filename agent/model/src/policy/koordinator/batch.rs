//! Best-effort pods, whose CPU and memory are extended resources that kubelet does not enforce.

use super::{
    Koordinator, Member,
    view::{self, quota_of},
};
use crate::{
    policy::{Declared, cluster::bandwidth_for},
    setting::{Curve, File, Limit, Settings, Value, shares_for},
};

/// The CPU and memory that a container or a pod may use.
#[derive(Clone, Copy)]
struct Budget {
    /// The CPU request. Like `cpu`, it is in thousandths of a CPU.
    request: u64,
    cpu: Limit,
    memory: Limit,
}

impl Budget {
    const NOTHING: Self = Self { request: 0, cpu: Limit::At(0), memory: Limit::At(0) };

    fn of(declared: &Declared) -> Self {
        let Declared { requests, limits, .. } = declared;
        if !has_batch(declared) {
            let request = requests.cpu.unwrap_or(0);
            return Self { request, cpu: limit(limits.cpu), memory: limit(limits.memory) };
        }
        Self {
            request: requests.batch_cpu.unwrap_or(0),
            cpu: limit(limits.batch_cpu),
            memory: limit(limits.batch_memory),
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            request: self.request.saturating_add(other.request),
            cpu: self.cpu.plus(other.cpu),
            memory: self.memory.plus(other.memory),
        }
    }

    fn max(self, other: Self) -> Self {
        Self {
            request: self.request.max(other.request),
            cpu: self.cpu.max(other.cpu),
            memory: self.memory.max(other.memory),
        }
    }
}

fn limit(amount: Option<u64>) -> Limit {
    amount.map_or(Limit::Max, Limit::new)
}

fn has_batch(declared: &Declared) -> bool {
    let amounts = [declared.requests, declared.limits];
    amounts.iter().any(|amounts| amounts.batch_cpu.or(amounts.batch_memory).is_some())
}

impl Koordinator<'_> {
    /// Returns the containers of a best-effort pod that has batch resources. The Pod spec is
    /// preferred to the annotation, because only the spec identifies init containers and sidecars.
    fn batch_containers(&self) -> &[Declared] {
        let of_spec = self.subject.spec.map(|spec| &spec.containers[..]);
        let lists = of_spec.into_iter().chain([&self.intent().batch[..]]);
        let mut lists = lists.filter(|list| self.class() == "BE" && list.iter().any(has_batch));
        lists.next().unwrap_or_default()
    }

    /// Returns a container's batch resources, or `None` if it has ordinary resources, as an
    /// injected sidecar does.
    pub(super) fn batch_amounts(&self, name: &str) -> Option<&Declared> {
        self.batch_containers().iter().find(|declared| declared.name == name && has_batch(declared))
    }

    pub(super) fn batch_container(&self, name: &str, runtime: &Settings) -> Settings {
        let Some(declared) = self.batch_amounts(name) else {
            return Settings::new();
        };
        let Budget { request, cpu, memory } = Budget::of(declared);
        let mut settings =
            Settings::from_iter([(File::CpuWeight.into(), Value::Shares(shares_for(request)))]);
        // "No limit" needs no claim, unless it must replace a limit that the runtime set.
        if cpu != Limit::Max || quota_of(runtime) != Limit::Max {
            let bandwidth = self.normalized(bandwidth_for(cpu));
            settings.insert(File::CpuMax.into(), Value::Bandwidth(bandwidth));
        }
        if memory != Limit::Max || runtime.contains_key(&File::MemoryMax.into()) {
            settings.insert(File::MemoryMax.into(), Value::Limit(memory));
        }
        settings
    }

    /// Returns the pod's settings, which allow the most that its containers can use at one time.
    ///
    /// A container that is in neither the spec nor the annotation adds the limits that the runtime
    /// gave it, because cgroup v1 refuses a child whose quota is above its parent's.
    pub(super) fn batch_pod(&self, members: &[Member<'_>], is_v1: bool) -> Settings {
        let listed = self.batch_containers();
        if listed.is_empty() {
            return Settings::new();
        }
        // From here on, `cpu` is a quota in microseconds.
        let with_quota = |declared| {
            let budget = Budget::of(declared);
            let bandwidth = bandwidth_for(budget.cpu);
            let bandwidth =
                if has_batch(declared) { self.normalized(bandwidth) } else { bandwidth };
            Budget { cpu: bandwidth.quota.unwrap_or(Limit::Max), ..budget }
        };
        let (mut lasting, mut peak) = (Budget::NOTHING, Budget::NOTHING);
        for declared in listed {
            let running = lasting.plus(with_quota(declared));
            peak = peak.max(running);
            if !declared.is_init {
                lasting = running;
            }
        }
        for member in members.iter().filter(|member| listed.iter().all(|d| d.name != member.name)) {
            let memory = member.runtime.get(&File::MemoryMax.into()).and_then(Value::limit);
            let memory = memory.unwrap_or(Limit::Max);
            peak = peak.plus(Budget { request: 0, cpu: quota_of(member.runtime), memory });
        }
        // The cgroup competes with other pods, whose weights kubelet computes with the linear
        // curve.
        let shares = shares_for(peak.request);
        let weight =
            if is_v1 { Value::Shares(shares) } else { Value::number(Curve::Linear.weight(shares)) };
        Settings::from_iter([
            (File::CpuWeight.into(), weight),
            (File::CpuMax.into(), view::bandwidth(peak.cpu)),
            (File::MemoryMax.into(), Value::Limit(peak.memory)),
        ])
    }
}
