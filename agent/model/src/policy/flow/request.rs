//! Describes the agent's work as an API request, so that a `FlowSchema` can match it.

/// A piece of work, described as an API request on the resource `cgroups` in the group
/// `cgwarden.io`.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The kind of work, which decides the request's `cgwarden:` group.
    pub class: Class,
    /// The API verb, such as `update` or `list`.
    pub verb: &'static str,
    /// The pod's namespace, or `None` for work on the whole node.
    pub namespace: Option<&'a str>,
    /// The pod's service account in `namespace`, or `None` for a command.
    pub service_account: Option<&'a str>,
}

/// The kind of work. A more urgent class sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Work that the runtime or a command is waiting for. It is never queued.
    Hook,
    /// The repair of drift, and other work that a kernel event triggers.
    Repair,
    /// The reconciliation of all of a cgroup's settings, for example after a policy changes.
    Rollout,
    /// A request to the admin API.
    Admin,
}

impl Request<'_> {
    pub(super) fn user(&self) -> String {
        match self.namespace.zip(self.service_account) {
            Some((namespace, name)) => format!("system:serviceaccount:{namespace}:{name}"),
            None => "root".into(),
        }
    }

    pub(super) fn is_in(&self, group: &str) -> bool {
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
