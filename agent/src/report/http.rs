//! Serves `/metrics`, `/healthz` and `/readyz` on a thread of their own, so that no scrape delays a hook.
//!
//! Each connection serves one request. Connections that have sent none, scrapes and probes each
//! have their own room, so that no kind can crowd out another.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    sync::{Arc, OnceLock, Weak},
    thread,
    time::Duration,
};

use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Bytes, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
};

use super::{bound::Bound, scraper::Scraper};

/// A connection is closed after this long, whatever its client has sent or read.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond this many connections without a request, the oldest is closed.
const MAX_SILENT: usize = 128;
/// Beyond this many, a request gets the status 503.
const MAX_SCRAPES: usize = 128;
const MAX_PROBES: usize = 128;
const MAX_REQUEST_BYTES: usize = 32 << 10;

/// The source of the data that the endpoints serve.
pub trait Probes: Clone + Send + Sync + 'static {
    /// Returns the text of `/metrics`.
    fn scrape(&self) -> String;

    /// Checks liveness. An error says why the agent should be restarted.
    fn health(&self) -> impl Future<Output = Result<(), String>> + Send;

    /// Checks readiness. An error says what the agent is waiting for.
    fn readiness(&self) -> Result<(), String>;

    fn bound_reached(&self, bound: Bound);
}

struct Server<P> {
    probes: P,
    scraper: Scraper,
    room_for_scrapes: Arc<Semaphore>,
    room_for_probes: Arc<Semaphore>,
}

/// A connection gets a place with its request, and keeps it until it is closed.
type Place = OnceLock<OwnedSemaphorePermit>;

pub fn spawn_server(listener: std::net::TcpListener, probes: impl Probes) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let source = probes.clone();
    let server = Arc::new(Server {
        probes,
        scraper: Scraper::spawn(MAX_SCRAPES, move || source.scrape())?,
        room_for_scrapes: Semaphore::new(MAX_SCRAPES).into(),
        room_for_probes: Semaphore::new(MAX_PROBES).into(),
    });
    let run = move || {
        runtime.block_on(async {
            let listener =
                TcpListener::from_std(listener).expect("a new runtime accepts a listener");
            server.accept(listener).await
        })
    };
    thread::Builder::new().name("cgwarden-http".into()).spawn(run).map(drop)
}

impl<P: Probes> Server<P> {
    async fn accept(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut silent: VecDeque<(Weak<Place>, AbortHandle)> = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The agent is most likely out of descriptors, so trying again at once would only spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            silent.retain(|(place, _)| place.upgrade().is_some_and(|place| place.get().is_none()));
            if silent.len() >= MAX_SILENT
                && let Some((_, oldest)) = silent.pop_front()
            {
                oldest.abort();
                self.probes.bound_reached(Bound::HttpConnections);
            }
            let place = Arc::new(Place::new());
            let weak = Arc::downgrade(&place);
            silent.push_back((
                weak,
                tokio::spawn(Arc::clone(&self).serve(stream, place)).abort_handle(),
            ));
            // The new connection reads its request before a flood of others can replace it.
            tokio::task::yield_now().await;
        }
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, place: Arc<Place>) {
        let service = service_fn(|request| self.respond(request, &place));
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        if let Ok(Err(error)) = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
            tracing::debug!(%error, "a metrics connection ended");
        }
    }

    async fn respond<B>(
        &self,
        request: Request<B>,
        place: &Place,
    ) -> hyper::http::Result<Response<Full<Bytes>>> {
        let enter = |room: &Arc<Semaphore>| {
            Arc::clone(room).try_acquire_owned().is_ok_and(|permit| place.set(permit).is_ok())
        };
        let busy = |bound| {
            self.probes.bound_reached(bound);
            (StatusCode::SERVICE_UNAVAILABLE, "too many requests are under way\n".into())
        };
        let probe_reply = |result: Result<(), String>| match result {
            Ok(()) => (StatusCode::OK, "ok\n".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, Bytes::from(why + "\n")),
        };
        let (head, _) = request.into_parts();
        let (status, body) = match head.uri.path() {
            "/metrics" if !enter(&self.room_for_scrapes) => busy(Bound::Scrapes),
            "/metrics" => match self.scraper.scrape().await {
                Some(text) => (StatusCode::OK, text),
                None => busy(Bound::Scrapes),
            },
            "/healthz" | "/readyz" if !enter(&self.room_for_probes) => busy(Bound::HttpConnections),
            "/healthz" => probe_reply(self.probes.health().await),
            "/readyz" => probe_reply(self.probes.readiness()),
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(body.into())
    }
}
