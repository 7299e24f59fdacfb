//! The NRI plugin. It connects, registers, and handles the runtime's calls one at a time.
//!
//! It never asks the runtime to update a container, which can deadlock containerd before 2.4.

mod events;
mod resources;

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use cgwarden_model::{policy::Annotations, setting::quote};
use cgwarden_proto::frames::{Caller, Decoder, Message, TooLarge};
use cgwarden_proto::nri::{
    ConfigureRequest, ConfigureResponse, ContainerRequest, PodRequest, RegisterPluginRequest,
    Request, Response, StateChangeEvent, Status, SynchronizeRequest, SynchronizeResponse,
};
use prost::{DecodeError, Message as _};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{sleep, timeout},
};
use tonic::Code;

use self::events::{EVENTS, EventKind, Events};
use super::{awaited_socket::AwaitedSocket, cri::Cri, socket};
use crate::{
    backoff::Backoff,
    engine::{
        Engine,
        cri::{give_up_waiting_for_nri, set_nri, set_nri_ignores_oom_score, set_runtime_name},
    },
};

/// Plugins are called in the order of their indices, and a late one sees the others' changes.
const INDEX: &str = "95";
/// The mask of the events that every NRI version has. The runtime closes the socket if a plugin
/// subscribes to an event that it does not know.
const BASIC_EVENTS: i32 = 0x7ff;
const ALL_EVENTS: i32 = 0x1fff;
/// The runtime's timeout for a call, unless Configure names another. The agent's reply timeout is
/// half of it.
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the runtime may stay silent during the handshake. After a failed Synchronize, an old
/// runtime keeps the socket open and sends nothing.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const RECONNECT: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// How long the agent is not ready while the plugin cannot connect.
const READINESS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the runtime closed the socket")]
    Closed,
    #[error("the runtime did not finish the handshake")]
    HandshakeTimeout,
    #[error("the runtime refused the plugin: {}", quote(.0))]
    Refused(String),
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    #[error("the runtime sent what is not ttrpc: {0}")]
    Decode(#[from] DecodeError),
}

/// If the node has NRI, marks the agent as not ready until [`run`] has connected.
pub fn expect(engine: &Engine, paths: &[PathBuf]) {
    if socket::first_present(paths).is_some() {
        set_nri(engine, Err("the plugin is connecting".into()));
    }
}

/// Keeps the plugin connected to the first socket that exists. It may appear at any time.
pub async fn run(engine: &Engine, cri: &Cri, awaited: &AwaitedSocket) -> Infallible {
    // The count of failures starts with the first connection, so it is `None` on a node without NRI.
    let (mut failures, mut basic_only) = (None, false);
    // Why the plugin is not connected and since when, until the agent is ready without it.
    let mut outage = Some(("its socket is gone".to_owned(), Instant::now()));
    outage.take_if(|_| engine.read(|state| !state.readiness.awaits_nri()));
    loop {
        if let Some(path) = socket::first_present(awaited.paths()) {
            let events = Events { engine, cri, reply_timeout: DEFAULT_REQUEST_TIMEOUT / 2 };
            let mut session = Session {
                events,
                basic_only,
                mask: 0,
                pending_sync: Some(SynchronizeRequest::default()),
            };
            let Err(error) = session.run(path).await;
            let was_connected = session.pending_sync.is_none();
            basic_only = !was_connected && (basic_only || session.mask == ALL_EVENTS);
            let reason = format!("{}: {error}", path.display());
            if was_connected || failures.is_none() {
                (failures, outage) = (Some(0_u32), Some((String::new(), Instant::now())));
            }
            if let Some((last_reason, _)) = &mut outage {
                last_reason.clone_from(&reason);
                set_nri(engine, Err(reason));
            }
        }
        if let Some((reason, _)) = outage.take_if(|(_, since)| since.elapsed() >= READINESS_TIMEOUT)
        {
            give_up_waiting_for_nri(engine, &reason);
        }
        failures = failures.map(|failures| failures.saturating_add(1));
        match failures {
            None if outage.is_none() => awaited.wait().await,
            _ => sleep(RECONNECT.delay(failures.unwrap_or(u32::MAX))).await,
        }
    }
}

/// One connection to the runtime.
struct Session<'a> {
    events: Events<'a>,
    basic_only: bool,
    /// The mask of the events that the plugin subscribed to.
    mask: i32,
    /// The chunks of Synchronize that have arrived so far. It is `None` once the last one has been
    /// handled.
    pending_sync: Option<SynchronizeRequest>,
}

impl Session<'_> {
    async fn run(&mut self, path: &Path) -> Result<Infallible, Error> {
        let mut socket = UnixStream::connect(path).await?;
        let plugin =
            RegisterPluginRequest { plugin_name: "cgwarden".into(), plugin_idx: INDEX.into() };
        let register = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: plugin.encode_to_vec(),
        };
        let body = register.encode_to_vec();
        socket
            .write_all(
                &Message { caller: Caller::Plugin, call: 1, is_request: true, body }.encode(),
            )
            .await?;

        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 32 << 10]);
        loop {
            let read_timeout =
                if self.pending_sync.is_some() { HANDSHAKE_TIMEOUT } else { Duration::MAX };
            match timeout(read_timeout, socket.read(&mut buffer))
                .await
                .map_err(|_| Error::HandshakeTimeout)??
            {
                0 => return Err(Error::Closed),
                count => decoder.push(&buffer[..count])?,
            }
            // Configure can arrive before the reply to the plugin's registration.
            while let Some(message) = decoder.pop() {
                if message.is_request {
                    let body =
                        self.respond(Request::decode(&message.body[..])?).await.encode_to_vec();
                    socket
                        .write_all(&Message { is_request: false, body, ..message }.encode())
                        .await?;
                } else if let Some(status) = Response::decode(&message.body[..])?.status
                    && status.code != 0
                {
                    return Err(Error::Refused(status.message));
                }
            }
        }
    }

    async fn respond(&mut self, Request { method, payload, .. }: Request) -> Response {
        let result = match method.as_str() {
            "Configure" => {
                Ok(self.configure(&ConfigureRequest::decode(&payload[..]).unwrap_or_default()))
            }
            "Synchronize" => match SynchronizeRequest::decode(&payload[..]) {
                Ok(chunk) => Ok(self.synchronize(chunk).await),
                Err(error) => Err((Code::InvalidArgument, error.to_string())),
            },
            "Shutdown" => Ok(Vec::new()),
            _ => match decode_event(&method, &payload) {
                Some((event, request)) => self
                    .events
                    .handle(event, request)
                    .await
                    .map_err(|why| (Code::FailedPrecondition, why)),
                None if method == "StateChange" => Ok(Vec::new()),
                None => Err((Code::Unimplemented, format!("{} is not served", quote(&method)))),
            },
        };
        let (code, message) = result.as_ref().err().cloned().unwrap_or((Code::Ok, String::new()));
        Response {
            status: Some(Status { code: code as i32, message }),
            payload: result.unwrap_or_default(),
        }
    }

    fn configure(&mut self, request: &ConfigureRequest) -> Vec<u8> {
        let ConfigureRequest { runtime_name, runtime_version, request_timeout, nri_version } =
            request;
        tracing::info!(runtime_name, runtime_version, "registered with NRI");
        if let Ok(millis @ 1..) = u64::try_from(*request_timeout) {
            self.events.reply_timeout = Duration::from_millis(millis).min(HANDSHAKE_TIMEOUT) / 2;
        }
        set_runtime_name(self.events.engine, runtime_name);
        // NRI 0.7 added both the timeout in this request and the adjustment of the OOM score.
        set_nri_ignores_oom_score(self.events.engine, *request_timeout == 0);
        self.mask =
            if nri_version.is_empty() || self.basic_only { BASIC_EVENTS } else { ALL_EVENTS };
        ConfigureResponse { events: self.mask }.encode_to_vec()
    }

    async fn synchronize(&mut self, chunk: SynchronizeRequest) -> Vec<u8> {
        let SynchronizeRequest { mut pods, containers, more } = chunk;
        let started = Instant::now();
        // Keep only the annotations that the agent reads. Annotations are what makes the runtime's
        // state too large for one message.
        for pod in &mut pods {
            pod.annotations = Annotations::pick(&pod.annotations).kept().clone();
        }
        let state = self.pending_sync.get_or_insert_default();
        state.pods.extend(pods);
        state.containers.extend(containers);
        if !more && let Some(state) = self.pending_sync.take() {
            self.events.synchronize(&state).await;
            set_nri(self.events.engine, Ok(()));
        }
        self.events.engine.metrics().hook("nri", "Synchronize", "ok", started.elapsed());
        SynchronizeResponse { update: Vec::new(), more }.encode_to_vec()
    }
}

/// Decodes the event in a call. A payload that cannot be decoded is treated as empty, because an
/// error in the reply would fail the pod.
fn decode_event(
    method: &str,
    payload: &[u8],
) -> Option<((&'static str, EventKind), ContainerRequest)> {
    if method == "StateChange" {
        let StateChangeEvent { event, pod, container } = StateChangeEvent::decode(payload).ok()?;
        let event = EVENTS.get(usize::try_from(event).ok()?.checked_sub(1)?)?;
        return Some((*event, ContainerRequest { pod, container, linux_resources: None }));
    }
    let event = EVENTS.into_iter().find(|(name, _)| *name == method)?;
    let request = match event.1 {
        EventKind::Creating | EventKind::Container(_) => {
            ContainerRequest::decode(payload).unwrap_or_default()
        }
        _ => ContainerRequest {
            pod: PodRequest::decode(payload).unwrap_or_default().pod,
            ..Default::default()
        },
    };
    Some((event, request))
}
