//! The properties of systemd's units, over D-Bus.

use std::{collections::BTreeMap, io, path::PathBuf, time::Duration};

use cgwarden_model::setting::systemd::Property;
use zbus::{
    Connection,
    zvariant::{DynamicType, OwnedObjectPath, OwnedValue, Value},
};

use super::private_bus;

const SERVICE: &str = "org.freedesktop.systemd1";
const MANAGER_PATH: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
/// systemd answers nothing during a `daemon-reload`.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("systemd has no such unit")]
    NoUnit,
    #[error("systemd answers at none of {0:?}; name its socket with --dbus-socket")]
    NoBus(Vec<PathBuf>),
    #[error("systemd did not answer in time")]
    Timeout,
    #[error(transparent)]
    Bus(#[from] zbus::Error),
}

async fn connect(sockets: &[PathBuf]) -> Result<Connection, Error> {
    for socket in sockets {
        if let Ok(stream) = tokio::net::UnixStream::connect(socket).await {
            return Ok(if socket.ends_with("private") {
                private_bus::connect(stream).await?
            } else {
                zbus::connection::Builder::unix_stream(stream).build().await?
            });
        }
    }
    Err(Error::NoBus(sockets.into()))
}

/// What systemd says of a unit.
pub struct Unit {
    /// The properties that are numbers or masks.
    pub properties: BTreeMap<String, Property>,
    /// Whether systemd ends the whole unit when one of its processes is OOM-killed.
    pub ends_on_oom: bool,
}

/// A client whose calls block. It connects at its first call, and again after a failure.
pub struct Systemd {
    /// The first that accepts a connection is used.
    sockets: Vec<PathBuf>,
    runtime: tokio::runtime::Runtime,
    connection: Option<Connection>,
}

impl Systemd {
    pub fn new(sockets: Vec<PathBuf>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { sockets, runtime, connection: None })
    }

    /// Closes a connection to systemd's private socket. systemd sends every signal there, and keeps
    /// those that are not read in its own memory.
    pub fn rest(&mut self) {
        if let Some(connection) = self.connection.take_if(|connection| !connection.is_bus()) {
            // The socket is closed even if its shutdown fails.
            let _ = self.runtime.block_on(connection.close());
        }
    }

    /// Returns the unit that a cgroup directory belongs to, under the systemd driver.
    #[expect(
        clippy::case_sensitive_file_extension_comparisons,
        reason = "unit types are no extensions"
    )]
    pub fn unit_of(directory: &str) -> Option<&str> {
        directory
            .rsplit('/')
            .next()
            .filter(|name| name.ends_with(".scope") || name.ends_with(".slice"))
    }

    pub fn describe(&mut self, unit: &str) -> Result<Unit, Error> {
        let found = self.call(MANAGER_PATH, MANAGER, "GetUnit", &unit)?;
        let path: OwnedObjectPath = found.body().deserialize()?;
        let kind = if unit.rsplit('.').next() == Some("scope") { "Scope" } else { "Slice" };
        let interface = format!("{SERVICE}.{kind}");
        let all = self.call(&path, "org.freedesktop.DBus.Properties", "GetAll", &interface)?;
        let typed = |(name, value): (String, OwnedValue)| match &*value {
            Value::U64(number) => Some((name, Property::Number(*number))),
            Value::Array(_) => Some((name, Property::Mask(value.try_into().ok()?))),
            _ => None,
        };
        let all: BTreeMap<String, OwnedValue> = all.body().deserialize()?;
        let oom_policy = all.get("OOMPolicy").and_then(|policy| <&str>::try_from(&**policy).ok());
        let ends_on_oom = matches!(oom_policy, Some("kill" | "stop"));
        Ok(Unit { properties: all.into_iter().filter_map(typed).collect(), ends_on_oom })
    }

    /// Sets properties for as long as the unit lives. systemd has rewritten the unit's files when this returns.
    pub fn set(&mut self, unit: &str, properties: Vec<(&str, Property)>) -> Result<(), Error> {
        let untyped = |(name, property)| match property {
            Property::Number(number) => (name, Value::from(number)),
            Property::Mask(mask) => (name, Value::from(mask)),
        };
        let properties: Vec<_> = properties.into_iter().map(untyped).collect();
        self.call(MANAGER_PATH, MANAGER, "SetUnitProperties", &(unit, true, properties)).map(drop)
    }

    fn call(
        &mut self,
        path: &str,
        interface: &str,
        method: &str,
        body: &(impl serde::Serialize + DynamicType),
    ) -> Result<zbus::Message, Error> {
        let Self { sockets, runtime, connection } = self;
        let call = async {
            let bus = match connection.take() {
                Some(bus) => bus,
                None => connect(sockets).await?,
            };
            let reply = bus.call_method(Some(SERVICE), path, Some(interface), method, body).await;
            if matches!(reply, Ok(_) | Err(zbus::Error::MethodError(..))) {
                *connection = Some(bus);
            }
            reply.map_err(|error| match &error {
                zbus::Error::MethodError(name, ..) if name.ends_with(".NoSuchUnit") => {
                    Error::NoUnit
                }
                _ => Error::Bus(error),
            })
        };
        runtime.block_on(async {
            tokio::time::timeout(TIMEOUT, call).await.map_err(|_| Error::Timeout)?
        })
    }
}
