//! Unix sockets that only root, or the agent's own user, can use.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::{
        self,
        fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};
use tonic::transport::server::Connected;

use crate::{engine::Engine, report::Bound};

/// The most connections to one socket.
const MAX_CONNECTIONS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another agent is listening on {0}")]
    InUse(PathBuf),
    #[error("{0} exists and is not a socket")]
    NotASocket(PathBuf),
    #[error("cannot listen on {path}")]
    Io { path: PathBuf, source: io::Error },
}

/// Listens on `path`. A socket that a killed agent left there is replaced; a live one is not.
pub fn listen(path: &Path) -> Result<impl Stream<Item = io::Result<UnixStream>> + use<>, Error> {
    let failed = |source| Error::Io { path: path.into(), source };
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => return Err(Error::NotASocket(path.into())),
        Ok(_) if unix::net::UnixStream::connect(path).is_ok() => {
            return Err(Error::InUse(path.into()));
        }
        Ok(_) => fs::remove_file(path).map_err(failed)?,
        Err(_) => DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))
            .map_err(failed)?,
    }
    let listener = UnixListener::bind(path).map_err(failed)?;
    fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(failed)?;
    Ok(UnixListenerStream::new(listener)
        .filter(|accepted| accepted.as_ref().map_or(true, is_trusted)))
}

/// Closes each connection beyond [`MAX_CONNECTIONS`] at once, so that its client does not wait.
pub fn bounded<S: Stream<Item = io::Result<UnixStream>>>(
    accepted: S,
    engine: &Engine,
    bound: Bound,
) -> impl Stream<Item = io::Result<Counted>> + use<S> {
    let (room, engine) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), engine.clone());
    accepted.filter_map(move |accepted| {
        let Ok(place) = Arc::clone(&room).try_acquire_owned() else {
            engine.metrics().bound_reached(bound);
            return None;
        };
        Some(accepted.map(|stream| Counted { stream, _place: place }))
    })
}

/// A connection that counts against [`MAX_CONNECTIONS`] until it is dropped.
pub struct Counted {
    stream: UnixStream,
    _place: OwnedSemaphorePermit,
}

impl Connected for Counted {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    /// Without this, HTTP/2 splits a reply into one more write, and wakes its caller once more.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Returns the first of `paths` that is currently a socket.
pub fn first_present(paths: &[PathBuf]) -> Option<&PathBuf> {
    paths.iter().find(|path| is_present(path))
}

pub fn is_present(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_socket())
}

fn is_trusted(stream: &UnixStream) -> bool {
    let uid = stream.peer_cred().map(|peer| peer.uid()).ok();
    let is_trusted = uid == Some(0) || uid == Some(nix::unistd::geteuid().as_raw());
    if !is_trusted {
        tracing::warn!(uid, "closed a connection from a user other than root");
    }
    is_trusted
}
