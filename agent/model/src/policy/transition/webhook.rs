//! Where a webhook is, and what it is told of each pod.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Uri;
use rustls_pki_types::{CertificateDer, pem::PemObject};

use super::spec;
use crate::{document::Checker, policy::FailurePolicy, setting::Invalid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    pub endpoint: Endpoint,
    /// Between one question about a pod and the next.
    pub interval: Duration,
    pub poll: Option<Poll>,
    pub on_failure: FailurePolicy,
    pub parameters: Vec<(String, Parameter)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub url: Uri,
    /// With none, the system's are trusted.
    pub roots: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Poll {
    pub endpoint: Endpoint,
    pub key: Option<String>,
    pub interval: Duration,
    /// Of the whole task.
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    Fixed(String),
    /// The names that lead to it in the Pod object.
    Field(Vec<String>),
}

impl Webhook {
    pub(super) fn compile(given: spec::Webhook, checker: &mut Checker<'_>) -> Option<Self> {
        let spec::ClientConfig { url, ca_bundle, interval_seconds, poll } = given.client_config;
        let seconds = |given: Option<u32>, usual| {
            Duration::from_secs(given.filter(|seconds| *seconds > 0).unwrap_or(usual).into())
        };
        let (endpoint, poll) = checker.within("clientConfig", |checker| {
            let endpoint = Endpoint::compile(&url, ca_bundle.as_deref(), checker);
            let poll = poll.and_then(|poll| {
                let mut own = checker.within("poll", |checker| {
                    Endpoint::compile(&poll.url, poll.ca_bundle.as_deref(), checker)
                })?;
                if own.roots.is_empty() {
                    own.roots.clone_from(&endpoint.as_ref()?.roots);
                }
                Some(Poll {
                    endpoint: own,
                    key: poll.raw_query_key.filter(|key| !key.is_empty()),
                    interval: seconds(poll.interval_seconds, 5),
                    timeout: seconds(poll.timeout_seconds, 60),
                })
            });
            (endpoint, poll)
        });
        let parameter = |(index, given): (usize, spec::Parameter)| {
            let field = given
                .value_from
                .and_then(|source| source.field_ref)
                .filter(|_| given.value.is_empty());
            let parsed = field
                .map_or(Ok(Parameter::Fixed(given.value)), |field| field_path(&field.field_path));
            Some((given.key, checker.within("parameters", |checker| checker.take(index, parsed))?))
        };
        let parameters = given.parameters.into_iter().enumerate().filter_map(parameter).collect();
        let on_failure = given.failure_policy.unwrap_or(FailurePolicy::Fail);
        Some(Self {
            endpoint: endpoint?,
            interval: seconds(interval_seconds, 5),
            poll,
            on_failure,
            parameters,
        })
    }
}

impl Endpoint {
    fn compile(url: &str, bundle: Option<&str>, checker: &mut Checker<'_>) -> Option<Self> {
        let parsed = url
            .trim()
            .parse::<Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url =
            checker.take("url", parsed.ok_or_else(|| Invalid::new(url, "an http or https URL")));
        let roots = checker.take(
            "caBundle",
            roots(bundle.unwrap_or_default()).ok_or("is not the base64 of PEM certificates"),
        );
        Some(Self { url: url?, roots: roots? })
    }
}

/// The manual's `Cg==`, an empty line, stands for none.
fn roots(bundle: &str) -> Option<Vec<CertificateDer<'static>>> {
    let pem = STANDARD.decode(bundle.split_whitespace().collect::<String>()).ok()?;
    let roots: Vec<_> = CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>().ok()?;
    (!roots.is_empty() || pem.trim_ascii().is_empty()).then_some(roots)
}

/// `status.podIP`, or `metadata.labels['a.b/c']`.
fn field_path(text: &str) -> Result<Parameter, Invalid> {
    let (dotted, key) = match text.strip_suffix("']").and_then(|rest| rest.split_once("['")) {
        Some((dotted, key)) => (dotted, Some(key)),
        None => (text, None),
    };
    let is_name = |name: &str| !name.is_empty() && !name.contains(['[', ']', ' ']);
    if !dotted.split('.').all(is_name) {
        return Err(Invalid::new(
            text,
            "a field path such as status.podIP or metadata.labels['app']",
        ));
    }
    Ok(Parameter::Field(dotted.split('.').chain(key).map(Into::into).collect()))
}
