//! The runtime's end of an NRI socket. It is as strict as the Go implementation, and shares no
//! framing code with the agent.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use cgwarden_proto::nri::{Request, Response, Status};
use prost::Message;

use super::patience;

/// The stream on which the runtime calls the plugin.
pub const TO_PLUGIN: u32 = 1;
/// The stream on which the plugin calls the runtime.
pub const TO_RUNTIME: u32 = 2;
/// Go reads a header through a buffer of this size, and fails on a frame that does not fit.
const GO_BUFFER: usize = 4096;

pub struct Ttrpc {
    socket: UnixStream,
    calls: u32,
}

impl Ttrpc {
    pub fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(patience())).unwrap();
        Self { socket, calls: 0 }
    }

    fn send(&mut self, stream: u32, call: u32, kind: u8, body: &[u8]) {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap().to_be_bytes();
        let header = [&length(body)[..], &call.to_be_bytes(), &[kind, 0]].concat();
        for part in [&header, body].into_iter().filter(|part| !part.is_empty()) {
            self.socket.write_all(&[&stream.to_be_bytes(), &length(part), part].concat()).unwrap();
        }
    }

    fn frame(&mut self) -> Option<(u32, Vec<u8>)> {
        let mut header = [[0; 4]; 2];
        self.socket.read_exact(header.as_flattened_mut()).ok()?;
        let [stream, length] = header.map(u32::from_be_bytes);
        let mut payload = vec![0; length as usize];
        self.socket.read_exact(&mut payload).ok()?;
        Some((stream, payload))
    }

    /// Returns the next message's stream, call id and body, or `None` once the plugin has disconnected.
    pub fn receive(&mut self) -> Option<(u32, u32, Vec<u8>)> {
        let (stream, mut bytes) = self.frame()?;
        assert!(
            bytes.len() <= GO_BUFFER,
            "a frame that starts a message has {} bytes",
            bytes.len()
        );
        let [length, call] =
            [0, 4].map(|at| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap()));
        while bytes.len() < 10 + length as usize {
            bytes.extend(self.frame()?.1);
        }
        Some((stream, call, bytes.split_off(10)))
    }

    pub fn request(&mut self, stream: u32, method: &str, payload: &impl Message) {
        let service = if stream == TO_PLUGIN { "Plugin" } else { "Runtime" };
        let request = Request {
            service: format!("nri.pkg.api.v1alpha1.{service}"),
            method: method.into(),
            payload: payload.encode_to_vec(),
        };
        self.calls += 1;
        self.send(stream, self.calls * 2 - 1, 1, &request.encode_to_vec());
    }

    pub fn respond(&mut self, stream: u32, call: u32, payload: Vec<u8>) {
        let response = Response { status: Some(Status::default()), payload };
        self.send(stream, call, 2, &response.encode_to_vec());
    }

    /// Reads the plugin's reply to the last request. It fails if the plugin makes a call of its own.
    pub fn reply<T: Message + Default>(&mut self) -> Result<T, Status> {
        let (stream, call, body) = self.receive().expect("the plugin answers");
        assert_eq!((stream, call), (TO_PLUGIN, self.calls * 2 - 1));
        let Response { status, payload } = Response::decode(&body[..]).unwrap();
        status
            .filter(|status| status.code != 0)
            .map_or_else(|| Ok(T::decode(&payload[..]).unwrap()), Err)
    }
}
