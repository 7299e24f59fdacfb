//! Sends one HTTP request to a webhook. A redirect is not followed, and counts as an error.

use std::{error::Error, sync::Arc, time::Duration};

use cgwarden_model::policy::transition::Endpoint;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Uri, body::Bytes, header};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, ring},
};
use serde_json::Value;

use crate::gate::webhook::Reply;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Sends `body` in a POST, or a GET if there is no body, and parses the reply.
pub async fn exchange(
    endpoint: &Endpoint,
    url: &Uri,
    body: Option<&Value>,
    timeout: Duration,
) -> Result<Reply, String> {
    let result = tokio::time::timeout(timeout, send(endpoint, url, body)).await;
    let body = result
        .map_err(|_| format!("no reply came in {}", humantime::format_duration(timeout)))?
        .map_err(|error| {
            let causes =
                std::iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        })?;
    Reply::parse(&body)
}

async fn send(
    endpoint: &Endpoint,
    url: &Uri,
    body: Option<&Value>,
) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
    let mut roots = RootCertStore::empty();
    let is_public = endpoint.roots.is_empty() && url.scheme_str() == Some("https");
    roots.add_parsable_certificates(if is_public {
        rustls_native_certs::load_native_certs().certs
    } else {
        endpoint.roots.clone()
    });
    let tls =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_root_certificates(roots).with_no_client_auth());
    let client = Client::builder(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .build(connector.https_or_http().enable_http1().build());
    let request = Request::builder()
        .method(if body.is_some() { Method::POST } else { Method::GET })
        .uri(url)
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::<Bytes>::from(body.map(Value::to_string).unwrap_or_default()))?;
    let response = client.request(request).await?;
    if !response.status().is_success() {
        return Err(format!("the reply has the status {}", response.status()).into());
    }
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    Ok(body
        .map_err(|error| {
            if error.is::<http_body_util::LengthLimitError>() {
                "the reply is larger than 1 MiB".into()
            } else {
                error
            }
        })?
        .to_bytes())
}

#[expect(
    deprecated,
    reason = "kube is built on ring too, and a second library would only add size"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
