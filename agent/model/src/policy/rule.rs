//! Evaluates a rule into the value that it claims for one cgroup.

use super::{
    Amounts, Declared, Role,
    amount::{Amount, Base},
};
use crate::{
    identity::Level,
    setting::{
        Bandwidth, Curve, DEFAULT_PERIOD, Device, File, IdSet, Key, Limit, MIN_QUOTA, Node,
        Settings, State, Status, Value, v1,
    },
};

/// Describes how to compute the value of one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A constant value.
    Fixed(Value),
    /// A value that was computed from the runtime's value for the same setting.
    Derived(Value),
    /// An amount of bytes or items.
    Amount(Amount),
    /// A CPU limit and period. A part that is not given follows the runtime's value.
    Bandwidth {
        /// The limit, in thousandths of a CPU or as a percentage.
        limit: Option<Amount>,
        /// The period, in microseconds.
        period: Option<u64>,
    },
    /// A CPU burst in CPUs. A burst in microseconds is [`Self::Fixed`].
    Burst(Amount),
    /// A set of CPUs or memory nodes.
    Ids {
        /// The requested ids.
        ids: IdSet,
        /// Whether to use the ids as they are, and not their intersection with the runtime's.
        r#override: bool,
    },
    /// A rule that may not raise a limit above the runtime's. Annotations make such rules.
    Capped(Box<Self>),
    /// A rule that has no value, for this reason.
    Impossible(Status),
}

/// The inputs for evaluating the rules of one cgroup.
#[derive(Clone, Copy)]
pub struct Basis<'a> {
    /// The runtime's claims. For a pod, these are the cpusets of its containers.
    pub runtime: &'a Settings,
    /// The desired values of the settings that come before this one in [`Rule::evaluation_order`].
    pub decided: &'a Settings,
    /// The container's entry in the Pod spec, or the reason why there is none.
    pub declared: &'a Result<&'a Declared, Status>,
    /// The pod's KubeDirector role, or the reason why there is none.
    pub role: &'a Result<&'a Role, Status>,
    /// Whether the cgroup is the pod's own or a container's.
    pub level: Level<&'a str>,
    /// The node that the cgroup is on.
    pub node: &'a Node,
}

impl Rule {
    /// Returns a key by which a setting sorts after those that its rules can refer to.
    pub fn evaluation_order(key: &Key) -> (bool, &Key) {
        (key.file != File::MemoryMax, key)
    }

    /// Returns whether the rule is a percentage of something other than the limit in force.
    pub fn is_share_of_the_spec(&self) -> bool {
        match self {
            Self::Amount(Amount::Share { of, .. }) => *of != Base::Max,
            Self::Capped(rule) => rule.is_share_of_the_spec(),
            _ => false,
        }
    }

    /// Returns whether the rule depends on the runtime's value for the same setting. Applying such
    /// a rule to its own result would give a different value.
    pub fn compounds(&self) -> bool {
        let is_share = |amount: &Amount| matches!(amount, Amount::Share { of: Base::Limit, .. });
        match self {
            Self::Derived(_) => true,
            Self::Amount(amount) | Self::Bandwidth { limit: Some(amount), .. } => is_share(amount),
            Self::Capped(rule) => rule.compounds(),
            _ => false,
        }
    }

    /// Evaluates the rule. Returns the value, with a note if it was clamped, or the reason why
    /// there is no value.
    pub fn value(&self, key: &Key, basis: Basis<'_>) -> Result<(Value, Option<String>), Status> {
        let value = match self {
            Self::Fixed(value) | Self::Derived(value) => value.clone(),
            Self::Capped(rule) => {
                let (value, note) = rule.value(key, basis)?;
                return basis.check_cap(key, &value).map(|()| (value, note));
            }
            Self::Amount(amount) => Value::Limit(basis.bytes(*amount, key.file)?),
            Self::Bandwidth { limit, period } => {
                let given = bandwidth(basis.runtime);
                let period = period.or(given.period).unwrap_or(DEFAULT_PERIOD);
                let quota = match limit {
                    Some(limit) => basis.cpu_time(*limit, period)?,
                    None => given.quota_per(period),
                };
                Value::Bandwidth(Bandwidth::new(quota.max(Limit::At(MIN_QUOTA)), period))
            }
            Self::Burst(amount) => {
                let period = bandwidth(basis.decided).period.unwrap_or(DEFAULT_PERIOD);
                Value::Limit(basis.cpu_time(*amount, period)?)
            }
            Self::Ids { ids, r#override } => Value::Ids(basis.ids(key, ids, *r#override)?),
            Self::Impossible(status) => return Err(status.clone()),
        };
        let quota = bandwidth(basis.decided).quota;
        basis.check_level(key, &value, quota)?;
        v1::to_v1(key, &value, basis.decided, basis.node)?;
        match (key.file, value.limit(), quota) {
            // The kernel refuses a burst above the quota.
            (File::CpuBurst, Some(burst), Some(quota)) if burst > quota => Ok((
                Value::Limit(quota),
                Some(format!("{burst} was clamped to the quota, {quota}")),
            )),
            _ => Ok((value, basis.why_without_effect(key))),
        }
    }
}

fn bandwidth(settings: &Settings) -> Bandwidth {
    settings.get(&File::CpuMax.into()).and_then(Value::bandwidth).unwrap_or_default()
}

fn require_limit(limit: Option<Limit>, file: File) -> Result<Limit, Status> {
    limit.filter(|limit| *limit != Limit::Max).ok_or_else(|| {
        State::Unresolved.because(format!("the runtime gave no {file} to take a share of"))
    })
}

fn require_limit_in_force(limit: Option<Limit>, file: File) -> Result<Limit, Status> {
    limit.filter(|limit| *limit != Limit::Max).ok_or_else(|| {
        State::Unresolved.because(format!("the container has no {file} to take a share of"))
    })
}

impl Basis<'_> {
    /// Refuses a value that cannot work on a pod's cgroup, or that cannot work on a container's.
    fn check_level(self, key: &Key, value: &Value, quota: Option<Limit>) -> Result<(), Status> {
        match self.level {
            Level::Pod => {
                if key.file == File::SwapMax && self.node.is_v1(key.file) {
                    return Err(State::Unsupported.because(
                        "on cgroup v1 a pod's swap limit would keep kubelet from raising its memory limit",
                    ));
                }
            }
            Level::Container(_) => {
                let bursts = key.file == File::CpuBurst && value.limit() > Some(Limit::At(0));
                if bursts && matches!(quota, None | Some(Limit::Max)) {
                    return Err(State::Ineffective.because("there is no CPU limit to burst above"));
                }
            }
        }
        Ok(())
    }

    /// Returns why the kernel takes a value for this setting and then ignores it.
    fn why_without_effect(self, key: &Key) -> Option<String> {
        let covers = |disks: &[Device]| match key.line.as_deref() {
            None | Some("default") => !disks.is_empty(),
            Some(line) => disks.iter().any(|disk| disk.to_string() == line),
        };
        let reason = match key.file {
            File::IoWeight if !covers(&self.node.io_cost_disks) => {
                "it needs the disk's cost model; write `MAJ:MIN enable=1` to the root cgroup's io.cost.qos"
            }
            File::IoBfqWeight if !covers(&self.node.bfq_disks) => {
                "it needs the disk to use the BFQ scheduler"
            }
            File::IoPrioClass if !covers(&self.node.io_priority_disks) => {
                "it needs the disk to use the mq-deadline or BFQ scheduler"
            }
            File::IoMax if self.level == Level::Pod && self.node.is_v1(key.file) => {
                "on cgroup v1 a pod's limits do not cover its containers; set them under container"
            }
            _ => return None,
        };
        Some(reason.into())
    }

    fn bytes(self, amount: Amount, file: File) -> Result<Limit, Status> {
        let limited = match file {
            File::HugetlbMax(size) | File::HugetlbRsvdMax(size) => File::HugetlbMax(size),
            File::PidsMax => file,
            _ => File::MemoryMax,
        };
        let limit = self.runtime.get(&limited.into()).and_then(Value::limit);
        let bytes = match amount {
            Amount::Exactly(bytes) => bytes,
            Amount::Share { thousandths_of_percent, of } => {
                let base = match (of, limited) {
                    (Base::Request | Base::Role, File::MemoryMax) => {
                        self.request_or_minimum(of, "memory", |amounts| amounts.memory)?
                    }
                    (Base::Request, File::PidsMax) | (Base::Role, _) => {
                        self.request_or_minimum(of, "amount of it", |_| None)?
                    }
                    (Base::Max, _) => {
                        let in_force = self.decided.get(&limited.into()).and_then(Value::limit);
                        require_limit_in_force(in_force, limited)?
                    }
                    // Kubernetes requires a request for huge pages to equal the limit.
                    _ => require_limit(limit, limited)?,
                };
                base.scale(thousandths_of_percent, 100_000)
            }
        };
        Ok(bytes.floor(file.granule(self.node.page_size).unwrap_or(1)))
    }

    /// Converts an amount of CPUs to microseconds in each `period`.
    fn cpu_time(self, amount: Amount, period: u64) -> Result<Limit, Status> {
        match amount {
            Amount::Exactly(millis) => Ok(millis.scale(period, 1000)),
            Amount::Share { thousandths_of_percent, of } => {
                let base = match of {
                    Base::Limit => require_limit(
                        Some(bandwidth(self.runtime).quota_per(period)),
                        File::CpuMax,
                    )?,
                    Base::Max => require_limit_in_force(
                        Some(bandwidth(self.decided).quota_per(period)),
                        File::CpuMax,
                    )?,
                    Base::Request | Base::Role => self
                        .request_or_minimum(of, "CPU", |amounts| amounts.cpu)?
                        .scale(period, 1000),
                };
                Ok(base.scale(thousandths_of_percent, 100_000))
            }
        }
    }

    /// Returns the container's request, or its role's minimum.
    fn request_or_minimum(
        self,
        of: Base,
        what: &str,
        amount: impl Fn(&Amounts) -> Option<u64>,
    ) -> Result<Limit, Status> {
        let (amounts, who) = match of {
            Base::Role => (&self.role.clone()?.minimums, "its role needs"),
            _ => (&self.declared.clone()?.requests, "the container requests"),
        };
        amount(amounts)
            .map(Limit::new)
            .ok_or_else(|| State::Unresolved.because(format!("{who} no {what}")))
    }

    /// Refuses a value that is above the runtime's limit for the same setting.
    fn check_cap(self, key: &Key, value: &Value) -> Result<(), Status> {
        let cap = match (key.file, self.runtime.get(key)) {
            // These settings only weigh a container against the others in its pod, or restrict it.
            (File::CpuWeight | File::CpuIdle | File::OomGroup, _) => return Ok(()),
            (File::HugetlbRsvdMax(size), _) => self.runtime.get(&File::HugetlbMax(size).into()),
            (_, cap) => cap,
        };
        // Kubelet allows no swap or huge pages unless it sets a limit, and NRI does not show that
        // limit. Treat a missing one as 0.
        let none = Value::number(0);
        let is_granted =
            matches!(key.file, File::SwapMax | File::HugetlbMax(_) | File::HugetlbRsvdMax(_));
        let Some(cap) = cap.or(is_granted.then_some(&none)) else { return Ok(()) };
        let exceeds = match (value.or(cap), cap) {
            (Value::Limit(value), Value::Limit(cap)) => value > *cap,
            (Value::Bandwidth(value), Value::Bandwidth(cap)) => value.rate() > cap.rate(),
            (Value::Fields(values), Value::Fields(caps)) => {
                values.iter().zip(caps).any(|(value, cap)| value > cap)
            }
            _ => false,
        };
        if exceeds {
            let cap = key.print(cap, Curve::default());
            return Err(State::Refused
                .because(format!("an annotation cannot go above the runtime's {cap}")));
        }
        Ok(())
    }

    fn ids(self, key: &Key, ids: &IdSet, r#override: bool) -> Result<IdSet, Status> {
        let ids = match self.runtime.get(key).and_then(Value::ids) {
            Some(given) if !r#override && !given.is_empty() => {
                Some(ids.intersection(given)).filter(|shared| !shared.is_empty()).ok_or_else(|| {
                    State::Refused.because(format!("{ids} has nothing in common with kubelet's {given}; override: true skips this check"))
                })?
            }
            _ => ids.clone(),
        };
        let online = if key.file == File::Mems { &self.node.mems } else { &self.node.cpus };
        if ids.is_subset(online) {
            Ok(ids)
        } else {
            Err(State::Refused.because(format!("{ids} goes beyond this node's {online}")))
        }
    }
}
