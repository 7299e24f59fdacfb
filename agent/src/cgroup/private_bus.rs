//! A connection to systemd's private socket, which is the only way to systemd on a node without D-Bus.
//!
//! There, systemd gives its well-known name as the sender of each message (`bus_on_connection` in its
//! `src/core/dbus.c`). zbus 5 panics on a sender that is not a unique name, so this module turns
//! the name into one before zbus looks at it.

use std::{io, os::fd::OwnedFd};

use tokio::net::{UnixStream, unix::OwnedReadHalf};
use zbus::{
    Connection, Message,
    connection::{
        Builder,
        socket::{BoxedSplit, ReadHalf},
    },
};

/// A header field starts with its code, which is 7 for the sender, and the signature of a string.
const SENDER_FIELD: &[u8] = b"\x07\x01s\0";
/// The fields follow the fixed part of the header, and each starts at a multiple of 8 bytes.
const FIRST_FIELD: usize = 16;

pub async fn connect(stream: UnixStream) -> zbus::Result<Connection> {
    let (read, write) = stream.into_split();
    let socket = BoxedSplit::new(Box::new(WithUniqueSender(read)), Box::new(write));
    // systemd is the only peer, so there is no bus to greet.
    Builder::socket(socket).p2p().build().await
}

#[derive(Debug)]
struct WithUniqueSender(OwnedReadHalf);

#[tonic::async_trait]
impl ReadHalf for WithUniqueSender {
    async fn receive_message(
        &mut self,
        sequence: u64,
        received: &mut Vec<u8>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> zbus::Result<Message> {
        let mut bytes =
            self.0.receive_message(sequence, received, descriptors).await?.data().to_vec();
        make_sender_unique(&mut bytes);
        // The message is whole, so this only parses it and reads nothing from the socket.
        self.0.receive_message(sequence, &mut bytes, descriptors).await
    }

    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        self.0.recvmsg(buffer).await
    }

    fn can_pass_unix_fd(&self) -> bool {
        self.0.can_pass_unix_fd()
    }
}

/// Replaces the first character of the sender with a colon, which is how a unique name starts.
fn make_sender_unique(message: &mut [u8]) {
    let mut starts = (FIRST_FIELD..message.len()).step_by(8);
    let field = starts.find(|start| message[*start..].starts_with(SENDER_FIELD));
    // The name follows the field's start and its own length, which have 4 bytes each.
    if let Some(first) = field.and_then(|start| message.get_mut(start + 8)) {
        *first = b':';
    }
}
