//! What a claim source is given, and what it returns.

use cgwarden_model::{
    identity::Level,
    policy::{Manager, Rule, Subject},
    setting::{BySetting, Curve, Key, Value},
};

use super::context::NodeContext;
use crate::{
    clock::Time,
    ledger::{Container, Creation, Immutable, Ledger, Managed, OperatorClaims, Pod, RuntimeValues},
};

/// Everything that the claims on one cgroup can depend on.
#[derive(Clone)]
pub struct Inputs<'a> {
    pub context: &'a NodeContext,
    /// The pod or container as selectors see it.
    pub subject: Subject<'a>,
    pub cgroup: Claimed<'a>,
    pub operators: &'a OperatorClaims,
    pub curve: Curve,
    pub now: Time,
}

/// The inputs that depend on the kind of cgroup.
#[derive(Clone)]
pub enum Claimed<'a> {
    Pod {
        /// Containers are resolved before their pod, so a source can derive the pod's claims from
        /// their desired values. Those go by this node's files, so convert them with `v1::to_v2`.
        containers: Vec<&'a Container>,
        /// The containers that are about to start.
        creations: &'a [Creation],
    },
    Container {
        name: &'a str,
        runtime: &'a RuntimeValues,
        immutable: &'a [Immutable],
    },
}

impl<'a> Inputs<'a> {
    /// Returns the inputs for a cgroup of the ledger.
    pub fn new(
        ledger: &'a Ledger,
        context: &'a NodeContext,
        managed: Managed<'a>,
        now: Time,
    ) -> Self {
        let cgroup = match managed {
            Managed::Pod(pod) => Claimed::Pod {
                containers: ledger.containers_of(pod).collect(),
                creations: &pod.creations,
            },
            Managed::Container(_, Container { name, runtime, immutable, .. }) => {
                Claimed::Container { name, runtime, immutable }
            }
        };
        let (subject, operators) = (managed.subject(), &managed.pod().operators);
        Self { context, subject, cgroup, operators, curve: ledger.curve(), now }
    }

    /// Returns the inputs for a container that is being created, and so is not in the ledger yet.
    pub fn for_creation(
        ledger: &'a Ledger,
        context: &'a NodeContext,
        pod: &'a Pod,
        Creation { name, runtime, .. }: &'a Creation,
        now: Time,
    ) -> Self {
        Self {
            context,
            subject: pod.subject(Level::Container(name)),
            cgroup: Claimed::Container { name, runtime, immutable: &[] },
            operators: &pod.operators,
            curve: ledger.curve(),
            now,
        }
    }
}

/// One manager's request for one setting.
pub struct Claim {
    pub manager: Manager,
    pub request: Request,
    /// Whether the claim is only reported, and never put in force.
    pub is_audited: bool,
    /// Whether the value is written without asking the guard.
    pub force: bool,
    /// The priority of a policy. Two policies with the same priority and different values are rivals.
    pub priority: Option<i32>,
    /// When the claim ends by itself. The engine resolves the cgroup again at that time.
    pub expires: Option<Time>,
}

pub enum Request {
    /// A rule, whose value has to pass the filters.
    Rule(Rule),
    /// A value of the runtime. The runtime writes it in any case, so no filter applies.
    RuntimeValue(Value),
    /// A value of the runtime that could not be parsed, with the reason.
    RuntimeRefusal(String),
}

impl Claim {
    /// Returns a claim that is enforced, asks the guard and never expires.
    pub fn new(manager: Manager, request: Request) -> Self {
        Self { manager, request, is_audited: false, force: false, priority: None, expires: None }
    }

    /// Returns a claim for a rule, which is audited if the whole agent only audits.
    pub fn for_rule(manager: Manager, rule: Rule, context: &NodeContext) -> Self {
        Self { is_audited: context.mode().audit, ..Self::new(manager, Request::Rule(rule)) }
    }
}

/// The claims on each setting of one cgroup, by its cgroup v2 name.
pub struct Claims {
    /// Each setting's claims, the highest first.
    pub(super) by_setting: BySetting<Vec<Claim>>,
    /// When the first of them expires.
    pub(super) next_expiry: Option<Time>,
    now: Time,
}

impl Claims {
    pub(super) fn new(now: Time) -> Self {
        Self { by_setting: BySetting::new(), next_expiry: None, now }
    }

    /// Adds a claim below all that were added before it. One that has expired is left out.
    pub fn add(&mut self, key: Key, claim: Claim) {
        if let Some(expires) = claim.expires {
            if expires <= self.now {
                return;
            }
            self.next_expiry = Some(self.next_expiry.map_or(expires, |next| next.min(expires)));
        }
        self.by_setting.entry(key).or_default().push(claim);
    }
}
