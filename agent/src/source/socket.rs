//! Unix sockets that only root, or the agent's own user, can use.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::{
        self,
        fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use tokio::net::{UnixListener, UnixStream};
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};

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

/// Returns the first of `paths` that is currently a socket.
pub fn first_present(paths: &[PathBuf]) -> Option<&PathBuf> {
    paths.iter().find(|path| fs::metadata(path).is_ok_and(|found| found.file_type().is_socket()))
}

fn is_trusted(stream: &UnixStream) -> bool {
    let uid = stream.peer_cred().map(|peer| peer.uid()).ok();
    let is_trusted = uid == Some(0) || uid == Some(nix::unistd::geteuid().as_raw());
    if !is_trusted {
        tracing::warn!(uid, "closed a connection from a user other than root");
    }
    is_trusted
}
