//! Kubernetes's `FlowSchema` and `PriorityLevelConfiguration`, and how our work looks to them.

mod level;
mod schema;

pub use self::{
    level::{PriorityLevel, Queuing},
    schema::FlowSchema,
};

/// A piece of work, as an API request on the resource `cgroups` in the group `cgwarden.io`.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub class: Class,
    pub verb: &'static str,
    /// `None` for work on the whole node.
    pub namespace: Option<&'a str>,
    /// That of the pod, in `namespace`. `None` for a command.
    pub service_account: Option<&'a str>,
}

/// The more urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// The runtime or a command waits for it. It is never queued.
    Hook,
    Repair,
    Rollout,
    Admin,
}

impl Request<'_> {
    fn user(&self) -> String {
        match self.namespace.zip(self.service_account) {
            Some((namespace, name)) => format!("system:serviceaccount:{namespace}:{name}"),
            None => "root".into(),
        }
    }

    fn is_in(&self, group: &str) -> bool {
        match (group, group.strip_prefix("system:serviceaccounts")) {
            ("*" | "system:authenticated", _) => true,
            ("cgwarden:repair", _) => self.class == Class::Repair,
            ("cgwarden:rollout", _) => self.class == Class::Rollout,
            ("cgwarden:admin", _) => self.class == Class::Admin,
            (_, Some(rest)) => {
                self.service_account.is_some()
                    && (rest.is_empty() || rest.strip_prefix(':') == self.namespace)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests;
