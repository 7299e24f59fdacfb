//! The webhook of a transition rule: where it is, and what it is sent about each pod.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Uri;
use rustls_pki_types::{CertificateDer, pem::PemObject};

use super::spec;
use crate::{document::Checker, policy::FailurePolicy, setting::Invalid};

/// A webhook that approves or rejects a pod's change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    /// Where requests are sent.
    pub endpoint: Endpoint,
    /// The time between two requests about the same pod.
    pub interval: Duration,
    /// How to poll for the result, if the webhook answers asynchronously.
    pub poll: Option<Poll>,
    /// Whether a failed call blocks the change.
    pub on_failure: FailurePolicy,
    /// The named values that are sent for each pod.
    pub parameters: Vec<(String, Parameter)>,
}

/// An HTTP or HTTPS server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The URL to call.
    pub url: Uri,
    /// The trusted CA certificates. If the list is empty, the system's certificates are trusted.
    pub roots: Vec<CertificateDer<'static>>,
}

/// How to poll for the result of a webhook's asynchronous task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Poll {
    /// Where the polls are sent.
    pub endpoint: Endpoint,
    /// The name of the query parameter that identifies the task, if it is not the default.
    pub key: Option<String>,
    /// The time between two polls.
    pub interval: Duration,
    /// The time limit for the whole task.
    pub timeout: Duration,
}

/// A value that is sent to a webhook for each pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// A constant.
    Fixed(String),
    /// A field of the Pod object, given by the names on the path to it.
    Field(Vec<String>),
}

impl Webhook {
    pub(super) fn compile(given: spec::Webhook, checker: &mut Checker<'_>) -> Option<Self> {
        let spec::ClientConfig { url, ca_bundle, interval_seconds, poll } = given.client_config;
        let seconds = |given: Option<u32>, default| {
            Duration::from_secs(given.filter(|seconds| *seconds > 0).unwrap_or(default).into())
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
            let parsed = match given.value_from.and_then(|source| source.field_ref) {
                Some(field) if given.value.is_empty() => field_path(&field.field_path),
                _ => Ok(Parameter::Fixed(given.value)),
            };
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

/// Decodes a `caBundle`. Kuperator's manual uses `Cg==`, an empty line, to mean no certificates.
fn roots(bundle: &str) -> Option<Vec<CertificateDer<'static>>> {
    let pem = STANDARD.decode(bundle.split_whitespace().collect::<String>()).ok()?;
    let roots: Vec<_> = CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>().ok()?;
    (!roots.is_empty() || pem.trim_ascii().is_empty()).then_some(roots)
}

/// Parses a field path such as `status.podIP` or `metadata.labels['a.b/c']`.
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
