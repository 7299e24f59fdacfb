//! The service behind the command line.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cgwarden_proto::admin::{
    EventsRequest, EventsResponse, ExplainRequest, ExplainResponse, GetRequest, GetResponse,
    admin_server,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::{
    enforce::{Engine, NotFound},
    identity::Target,
    store::Filter,
};

pub struct Admin(pub Engine);

#[tonic::async_trait]
impl admin_server::Admin for Admin {
    type EventsStream = ReceiverStream<Result<EventsResponse, Status>>;

    async fn get(&self, _: Request<GetRequest>) -> Result<Response<GetResponse>, Status> {
        let containers = aside(&self.0, |engine| Ok(engine.containers())).await?;
        Ok(Response::new(GetResponse { containers }))
    }

    async fn explain(
        &self,
        request: Request<ExplainRequest>,
    ) -> Result<Response<ExplainResponse>, Status> {
        let target = target(&request.get_ref().target)?;
        aside(&self.0, move |engine| Ok(engine.explain(&target)?)).await.map(Response::new)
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
        let filter =
            Filter { types, since, target: (!text.is_empty()).then(|| target(&text)).transpose()? };
        let (sender, receiver) = mpsc::channel(64);
        let engine = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                streamed = stream_events(&engine, &filter, follow, &sender) => {
                    if let Err(status) = streamed {
                        // If the client has gone, there is nobody to tell.
                        let _ = sender.send(Err(status)).await;
                    }
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}

/// Reads from the history only, so a slow client misses nothing and holds nothing up.
async fn stream_events(
    engine: &Engine,
    filter: &Filter,
    follow: bool,
    sender: &mpsc::Sender<Result<EventsResponse, Status>>,
) -> Result<(), Status> {
    let mut changes = engine.history_changes();
    let mut cursor = 0;
    loop {
        let filter = filter.clone();
        let read = move |engine: &Engine| {
            let page = engine.store().events(&filter, &mut cursor);
            page.map(|page| (page, cursor))
                .map_err(|error| Status::internal(format!("cannot read the history: {error}")))
        };
        let (page, next) = aside(engine, read).await?;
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

/// Runs off the thread that answers hooks.
async fn aside<T: Send + 'static>(
    engine: &Engine,
    work: impl FnOnce(&Engine) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let engine = engine.clone();
    tokio::task::spawn_blocking(move || work(&engine))
        .await
        .map_err(|error| Status::internal(error.to_string()))?
}

fn target(text: &str) -> Result<Target, Status> {
    Target::parse(text).map_err(|invalid| Status::invalid_argument(invalid.0))
}

impl From<NotFound> for Status {
    fn from(error: NotFound) -> Self {
        Self::not_found(error.to_string())
    }
}
