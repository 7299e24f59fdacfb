//! The file that registers the agent as a hook server of koord-runtime-proxy.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "cgwarden.json";
/// The file is written under this name and then renamed. The proxy reads every file whose name ends
/// in `json`, and crashes on one that is half written.
const TEMPORARY_NAME: &str = ".cgwarden.draft";
const HOOKS: [&str; 7] = [
    "PreRunPodSandbox",
    "PostStopPodSandbox",
    "PreCreateContainer",
    "PreStartContainer",
    "PostStartContainer",
    "PostStopContainer",
    "PreUpdateContainerResources",
];

/// What the proxy does when a hook returns an error or cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
pub enum OnFailure {
    /// Go on without the hook
    Ignore,
    /// Fail the call to the runtime
    Fail,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} already takes the hook {1}, and the proxy calls only one server for each; remove that file and restart"
    )]
    Taken(PathBuf, String),
    #[error("cannot write to {path}: {error}")]
    Io { path: PathBuf, error: io::Error },
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct OwnRegistration<'a> {
    remote_endpoint: &'a Path,
    failure_policy: OnFailure,
    runtime_hooks: [&'a str; 7],
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct OtherRegistration {
    runtime_hooks: Vec<String>,
}

/// Writes and removes the agent's file in the proxy's configuration directory.
#[derive(Clone, Debug)]
pub struct Registrar {
    pub directory: PathBuf,
    pub socket: PathBuf,
    pub on_failure: OnFailure,
}

impl Registrar {
    /// Registers the agent. Returns false if the node has no proxy.
    pub fn register(&self) -> Result<bool, Error> {
        register(&self.directory, &self.socket, self.on_failure)
    }

    pub fn is_registered(&self) -> bool {
        self.directory.join(FILE_NAME).exists()
    }

    /// Removes the agent's file. The proxy notices that within a minute.
    pub fn withdraw(&self) -> Result<(), Error> {
        let removed = if self.is_registered() {
            fs::remove_file(self.directory.join(FILE_NAME))
        } else {
            Ok(())
        };
        removed.map_err(|error| Error::Io { path: self.directory.clone(), error })
    }
}

/// Looks for another server that has registered one of the agent's hooks. Returns that server's
/// file and the hook.
pub fn rival(directory: &Path) -> Option<(PathBuf, String)> {
    let others = fs::read_dir(directory)
        .ok()?
        .flatten()
        .filter(|entry| entry.file_name() != FILE_NAME)
        .map(|entry| entry.path());
    others.filter(|other| other.to_string_lossy().ends_with("json")).find_map(|other| {
        let registration: OtherRegistration =
            serde_json::from_slice(&fs::read(&other).ok()?).ok()?;
        Some((
            other,
            registration.runtime_hooks.into_iter().find(|hook| HOOKS.contains(&hook.as_str()))?,
        ))
    })
}

/// Writes the agent's file. Returns false if `directory` does not exist, which means that the node
/// has no proxy.
fn register(directory: &Path, socket: &Path, on_failure: OnFailure) -> Result<bool, Error> {
    let failed = |error| Error::Io { path: directory.into(), error };
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        entries => drop(entries.map_err(failed)?),
    }
    let path = directory.join(FILE_NAME);
    if let Some((other, hook)) = rival(directory) {
        // With both files there, each call would go to one server or the other at random.
        let _ = fs::remove_file(&path);
        return Err(Error::Taken(other, hook));
    }
    let write = || {
        let registration = OwnRegistration {
            remote_endpoint: &std::path::absolute(socket)?,
            failure_policy: on_failure,
            runtime_hooks: HOOKS,
        };
        let contents = serde_json::to_vec(&registration)?;
        // The proxy reloads a file that is replaced, and can crash if a call arrives meanwhile.
        if fs::read(&path).is_ok_and(|old| old == contents) {
            return Ok(());
        }
        let temporary = directory.join(TEMPORARY_NAME);
        let mut file = fs::File::create(&temporary)?;
        file.write_all(&contents)?;
        file.sync_all()?;
        fs::rename(temporary, path)
    };
    write().map(|()| true).map_err(failed)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_file_is_only_replaced_if_it_changes() {
        let folder = tempfile::tempdir().unwrap();
        let inode_after = |on_failure| {
            register(folder.path(), Path::new("/run/h.sock"), on_failure).unwrap();
            fs::metadata(folder.path().join(FILE_NAME)).unwrap().ino()
        };
        let first = inode_after(OnFailure::Ignore);
        assert_eq!(inode_after(OnFailure::Ignore), first);
        assert_ne!(inode_after(OnFailure::Fail), first);
    }

    #[test]
    fn it_yields_to_a_server_with_the_same_hooks_only() {
        let folder = tempfile::tempdir().unwrap();
        let (directory, other) = (folder.path(), folder.path().join("koordlet.json"));
        let absent = directory.join("absent");
        let register = |directory| register(directory, Path::new("/run/h.sock"), OnFailure::Ignore);
        assert!(!register(&absent).unwrap());

        fs::write(&other, r#"{"runtime-hooks": ["PreRemoveRunPodSandbox"]}"#).unwrap();
        assert!(register(directory).unwrap());
        let written: serde_json::Value =
            serde_json::from_slice(&fs::read(directory.join(FILE_NAME)).unwrap()).unwrap();
        assert_eq!(
            written,
            serde_json::json!({"remote-endpoint": "/run/h.sock", "failure-policy": "Ignore", "runtime-hooks": HOOKS})
        );

        fs::write(&other, r#"{"runtime-hooks": ["PreCreateContainer"]}"#).unwrap();
        assert!(matches!(register(directory), Err(Error::Taken(path, _)) if path == other));
        assert_eq!(fs::read_dir(directory).unwrap().count(), 1);
    }
}
