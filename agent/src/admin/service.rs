//! The gRPC service behind the command line. It parses each request and runs its command.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use cgwarden_client::files;
use cgwarden_model::{
    fleet::ObserverReport,
    identity::{Name, Target},
    policy::{Manager, typed_rules},
    setting::{File, Invalid},
};
use cgwarden_proto::admin::{
    self as proto, AdviseRequest, AdviseResponse, ChangesResponse, DiffRequest, EventsRequest,
    EventsResponse, ExplainRequest, ExplainResponse, GetRequest, GetResponse, PauseRequest,
    PauseResponse, RestoreRequest, RestoreResponse, ResumeRequest, ResumeResponse, RolloutsRequest,
    RolloutsResponse, UsageRequest, UsageResponse, admin_server,
};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status};

use super::{
    advise,
    claim::{self, ClaimRequest, Release},
    diff,
    error::AdminError,
    explain, history, pause, restore, rollouts, usage, view, wait,
};
use crate::{
    engine::Engine,
    observer::{Choice, PinDir},
    queue::Rejection,
    report::Bound,
    source::registration::Registrar,
    store::Filter,
};

const MAX_TTL: Duration = Duration::from_hours(24 * 365);
const MAX_TEXT_BYTES: usize = 1024;
const MAX_EVENT_STREAMS: usize = 64;

pub struct Admin {
    engine: Engine,
    registrar: Registrar,
    pins: Option<PinDir>,
    room_for_streams: Arc<Semaphore>,
}

impl Admin {
    pub fn new(engine: Engine, registrar: Registrar, pins: Option<PinDir>) -> Self {
        Self { engine, registrar, pins, room_for_streams: Semaphore::new(MAX_EVENT_STREAMS).into() }
    }
}

#[tonic::async_trait]
impl admin_server::Admin for Admin {
    type EventsStream = ReceiverStream<Result<EventsResponse, Status>>;

    async fn get(&self, _: Request<GetRequest>) -> Result<Response<GetResponse>, Status> {
        let containers =
            run_command(&self.engine, "list", None, |engine| Ok(view::containers(engine))).await?;
        Ok(Response::new(GetResponse { containers }))
    }

    async fn observers(
        &self,
        _: Request<proto::ObserversRequest>,
    ) -> Result<Response<proto::ObserversResponse>, Status> {
        let reports = self.engine.observers().iter().map(Choice::report);
        let observers = reports.map(|ObserverReport { feature, mechanism, reason }| {
            proto::Observer { feature, mechanism, reason }
        });
        Ok(Response::new(proto::ObserversResponse { observers: observers.collect() }))
    }

    async fn explain(
        &self,
        request: Request<ExplainRequest>,
    ) -> Result<Response<ExplainResponse>, Status> {
        let target = target(&request.get_ref().target)?;
        run_command(&self.engine, "get", namespace(Some(&target)), move |engine| {
            Ok(explain::explain(engine, &target)?)
        })
        .await
        .map(Response::new)
    }

    async fn apply(
        &self,
        request: Request<proto::ClaimRequest>,
    ) -> Result<Response<ChangesResponse>, Status> {
        let request = claim_request(request.into_inner()).map_err(AdminError::from)?;
        let changes =
            run_command(&self.engine, "patch", namespace(Some(&request.target)), move |engine| {
                Ok(claim::claim(engine, &request)?)
            })
            .await?;
        Ok(Response::new(ChangesResponse { changes }))
    }

    async fn diff(
        &self,
        request: Request<DiffRequest>,
    ) -> Result<Response<ChangesResponse>, Status> {
        let diff = |engine: &Engine| {
            let given = request.into_inner().files.into_iter();
            Ok(diff::diff(
                engine,
                given.map(|(name, bytes)| files::load(name.as_ref(), Ok(&bytes[..]))).collect(),
            )?)
        };
        Ok(Response::new(ChangesResponse {
            changes: run_command(&self.engine, "list", None, diff).await?,
        }))
    }

    async fn pause(
        &self,
        request: Request<PauseRequest>,
    ) -> Result<Response<PauseResponse>, Status> {
        let PauseRequest { target, ttl_milliseconds, reason } = request.into_inner();
        let (target, ttl, reason) = (
            optional_target(&target)?,
            ttl(ttl_milliseconds).map_err(AdminError::from)?,
            reason.map(check_length).transpose().map_err(AdminError::from)?,
        );
        run_command(&self.engine, "update", namespace(target.as_ref()), move |engine| {
            Ok(pause::pause(engine, target.as_ref(), ttl, reason)?)
        })
        .await?;
        Ok(Response::new(PauseResponse {}))
    }

    async fn resume(
        &self,
        request: Request<ResumeRequest>,
    ) -> Result<Response<ResumeResponse>, Status> {
        let (target, registrar) =
            (optional_target(&request.get_ref().target)?, self.registrar.clone());
        let ended =
            run_command(&self.engine, "update", namespace(target.as_ref()), move |engine| {
                let is_restored = || engine.read(|state| state.context.mode().restores());
                let (was_restored, ended) = (is_restored(), pause::resume(engine, target.as_ref()));
                if was_restored
                    && !is_restored()
                    && let Err(error) = registrar.register()
                {
                    engine.warn(Name::default(), error.to_string());
                }
                Ok(ended?)
            })
            .await?;
        Ok(Response::new(ResumeResponse { ended: ended as u64 }))
    }

    async fn restore(
        &self,
        _: Request<RestoreRequest>,
    ) -> Result<Response<RestoreResponse>, Status> {
        let (registrar, pins) = (self.registrar.clone(), self.pins.clone());
        let restore = move |engine: &Engine| {
            let response = restore::restore(engine);
            pins.as_ref().map_or(Ok(()), PinDir::remove_all).map_err(|error| {
                Status::internal(format!("cannot remove the observer's pins: {error}"))
            })?;
            registrar.withdraw().map_err(|error| Status::internal(error.to_string()))?;
            Ok(response?)
        };
        run_command(&self.engine, "deletecollection", None, restore).await.map(Response::new)
    }

    async fn measure(&self, _: Request<UsageRequest>) -> Result<Response<UsageResponse>, Status> {
        run_command(&self.engine, "list", None, |engine| Ok(usage::measure(engine)))
            .await
            .map(Response::new)
    }

    async fn advise(
        &self,
        request: Request<AdviseRequest>,
    ) -> Result<Response<AdviseResponse>, Status> {
        let target = optional_target(&request.get_ref().target)?;
        let verb = if target.is_some() { "get" } else { "list" };
        run_command(&self.engine, verb, namespace(target.as_ref()), move |engine| {
            Ok(advise::advise(engine, target.as_ref())?)
        })
        .await
        .map(Response::new)
    }

    async fn rollouts(
        &self,
        _: Request<RolloutsRequest>,
    ) -> Result<Response<RolloutsResponse>, Status> {
        run_command(&self.engine, "list", None, |engine| Ok(rollouts::status(engine)))
            .await
            .map(Response::new)
    }

    async fn events(
        &self,
        request: Request<EventsRequest>,
    ) -> Result<Response<Self::EventsStream>, Status> {
        let EventsRequest { types, since_milliseconds, target: text, follow } =
            request.into_inner();
        let since = since_milliseconds.map(|age| {
            SystemTime::now().checked_sub(Duration::from_millis(age)).unwrap_or(UNIX_EPOCH)
        });
        let filter = Filter { types, since, target: optional_target(&text)? };
        let place = Arc::clone(&self.room_for_streams).try_acquire_owned().map_err(|_| {
            self.engine.metrics().bound_reached(Bound::EventStreams);
            Status::resource_exhausted(format!("{MAX_EVENT_STREAMS} clients read events already"))
        })?;
        let (sender, receiver) = mpsc::channel(64);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            let _place = place;
            tokio::select! {
                () = sender.closed() => {}
                streamed = stream_events(&engine, &filter, follow, &sender) => {
                    if let Err(status) = streamed {
                        // Sending only fails if the client has disconnected, so the error is
                        // ignored.
                        let _ = sender.send(Err(status)).await;
                    }
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}

/// Streams events from the stored history, so a slow client misses none and delays nobody.
async fn stream_events(
    engine: &Engine,
    filter: &Filter,
    follow: bool,
    sender: &mpsc::Sender<Result<EventsResponse, Status>>,
) -> Result<(), Status> {
    let mut changes = engine.store().history_changes();
    let mut cursor = 0;
    loop {
        let (namespace, filter) = (namespace(filter.target.as_ref()), filter.clone());
        let read = move |engine: &Engine| {
            history::events(engine, filter, cursor).map_err(Status::internal)
        };
        let (page, next) = run_command(engine, "watch", namespace, read).await?;
        cursor = next;
        if page.is_empty() && (!follow || changes.changed().await.is_err()) {
            return Ok(());
        }
        for json in page {
            sender
                .send(Ok(EventsResponse { json }))
                .await
                .map_err(|_| Status::cancelled("the client has gone"))?;
        }
    }
}

/// Runs a command once the queue gives it a seat. The command runs to its end even if the client
/// disconnects, so that its seat is released.
async fn run_command<T: Send + 'static>(
    engine: &Engine,
    verb: &'static str,
    namespace: Option<String>,
    work: impl FnOnce(&Engine) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let result = tokio::spawn(wait::in_turn(engine.clone(), verb, namespace, work)).await;
    let busy = |why: Rejection| {
        Status::resource_exhausted(format!("the agent is busy ({}); try again", why.name()))
    };
    result.map_err(|error| Status::internal(error.to_string()))?.map_err(busy)?
}

fn namespace(target: Option<&Target>) -> Option<String> {
    match target? {
        Target::Named { namespace, .. } => Some(namespace.clone()),
        Target::IdPrefix(_) => None,
    }
}

fn target(text: &str) -> Result<Target, Status> {
    Target::parse(text).map_err(|invalid| Status::invalid_argument(invalid.0))
}

fn optional_target(text: &str) -> Result<Option<Target>, Status> {
    if text.is_empty() { Ok(None) } else { target(text).map(Some) }
}

fn ttl(milliseconds: Option<u64>) -> Result<Option<Duration>, Invalid> {
    match milliseconds.map(Duration::from_millis) {
        Some(ttl) if ttl.is_zero() || ttl > MAX_TTL => {
            Err(Invalid("a TTL is from 1ms to a year".into()))
        }
        ttl => Ok(ttl),
    }
}

fn check_length(text: String) -> Result<String, Invalid> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Invalid(format!("a value or reason may have {MAX_TEXT_BYTES} bytes")));
    }
    Ok(text)
}

fn claim_request(request: proto::ClaimRequest) -> Result<ClaimRequest, Invalid> {
    let rules =
        request.values.into_iter().map(|(name, text)| typed_rules(&name, &check_length(text)?));
    let files = request.release.iter().map(|name| File::unified(name)).collect::<Result<_, _>>()?;
    Ok(ClaimRequest {
        target: Target::parse(&request.target)?,
        manager: Manager::operator_name(&request.manager)?,
        rules: rules.collect::<Result<Vec<_>, _>>()?.concat(),
        release: if request.exact { Release::Omitted } else { Release::Files(files) },
        force: request.force_conflicts,
        ttl: ttl(request.ttl_milliseconds)?,
        with_pod: request.with_pod,
        reason: request.reason.map(check_length).transpose()?,
        dry_run: request.dry_run,
    })
}

impl From<AdminError> for Status {
    fn from(error: AdminError) -> Self {
        let code = match error {
            AdminError::NotFound(_) => Code::NotFound,
            AdminError::Invalid(_) => Code::InvalidArgument,
            AdminError::Conflict(_) => Code::Aborted,
            AdminError::Refused(_) => Code::FailedPrecondition,
            AdminError::NotStored(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
