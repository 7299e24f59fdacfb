//! Serves `/metrics`, `/healthz` and `/readyz` on a thread of their own, so that no scrape delays a hook.

use std::{convert::Infallible, io, sync::Arc, thread, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Bytes, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

/// A connection that sends no request for this long is closed, so that it no longer counts against
/// [`MAX_CONNECTIONS`].
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;

/// The source of the data that the endpoints serve.
pub trait Probes: Clone + Send + Sync + 'static {
    /// Returns the text of `/metrics`.
    fn scrape(&self) -> String;

    /// Checks liveness. An error says why the agent should be restarted.
    fn health(&self) -> impl Future<Output = Result<(), String>> + Send;

    /// Checks readiness. An error says what the agent is waiting for.
    fn readiness(&self) -> Result<(), String>;
}

pub fn spawn_server(listener: std::net::TcpListener, probes: impl Probes) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let run = move || {
        runtime.block_on(async {
            let listener =
                TcpListener::from_std(listener).expect("a new runtime accepts a listener");
            serve(listener, probes).await
        })
    };
    thread::Builder::new().name("cgwarden-http".into()).spawn(run).map(drop)
}

async fn serve(listener: TcpListener, probes: impl Probes) -> Infallible {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = Arc::clone(&permits).acquire_owned().await;
        let Ok((stream, _)) = listener.accept().await else {
            // The agent is most likely out of descriptors, so trying again at once would only spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let probes = probes.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| respond(request, &probes));
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
            if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
                tracing::debug!(%error, "a metrics connection ended");
            }
            drop(permit);
        });
    }
}

async fn respond<B>(
    request: Request<B>,
    probes: &impl Probes,
) -> hyper::http::Result<Response<Full<Bytes>>> {
    let probe_reply = |result: Result<(), String>| match result {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    let (head, _) = request.into_parts();
    let (status, body) = match head.uri.path() {
        "/metrics" => (StatusCode::OK, probes.scrape()),
        "/healthz" => probe_reply(probes.health().await),
        "/readyz" => probe_reply(probes.readiness()),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
        .body(body.into())
}
