//! Encodes and decodes NRI's transport. This module does no I/O.
//!
//! NRI multiplexes two byte streams over one socket, one for each [`Caller`]. Each stream carries
//! unary ttrpc messages, and a message may span several frames. All numbers are big-endian.
//!
//! | Layer | Header | Followed by |
//! |---|---|---|
//! | Frame | stream id (4 bytes), length (4) | the next bytes of that stream |
//! | Message | length (4 bytes), call id (4), type (1), flags (1) | a protobuf body |

use std::collections::VecDeque;

/// The largest message body that ttrpc allows.
const MAX_BODY: usize = 4 << 20;
/// The largest frame that any version of the multiplexer sends.
const MAX_FRAME: usize = 16 << 20;
const FRAME_HEADER: usize = 8;
const HEADER: usize = 10;

/// The side that sends the requests on a stream. The discriminant is the stream's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The container runtime calls the plugin.
    Runtime = 1,
    /// The plugin calls the container runtime.
    Plugin = 2,
}

/// A request or a response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The side that made the call, which selects the stream.
    pub caller: Caller,
    /// The id of the call. A response has the same id as its request.
    pub call: u32,
    /// Whether this is a request rather than a response.
    pub is_request: bool,
    /// An encoded [`Request`](crate::nri::Request) or [`Response`](crate::nri::Response).
    pub body: Vec<u8>,
}

/// A header announced a frame or a message that is larger than the protocol allows.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the runtime announced {0} bytes at once, which is past the protocol's limit")]
pub struct TooLarge(usize);

impl Message {
    /// Returns the bytes to write to the socket.
    ///
    /// The header and the body each get a frame. The runtime reads a header through a buffer of
    /// 4096 bytes, and closes the socket if a frame does not fit.
    pub fn encode(&self) -> Vec<u8> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let kind = if self.is_request { 1 } else { 2 };
        let header = [&length(&self.body)[..], &self.call.to_be_bytes(), &[kind, 0]].concat();
        let parts = [&header, &self.body].into_iter().filter(|part| !part.is_empty());
        parts
            .flat_map(|part| {
                [&(self.caller as u32).to_be_bytes()[..], &length(part), part].concat()
            })
            .collect()
    }
}

/// Reassembles messages from the bytes of the socket, however the reads split them.
#[derive(Debug, Default)]
pub struct Decoder {
    unframed: Vec<u8>,
    streams: [Vec<u8>; 2],
    whole: VecDeque<Message>,
}

fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Removes and returns the first `length` bytes of `buffer`, or `None` if it has fewer.
///
/// The result takes over the allocation, so that `buffer` does not stay large after a large message.
fn split_front(buffer: &mut Vec<u8>, length: usize) -> Option<Vec<u8>> {
    if buffer.len() < length {
        return None;
    }
    let rest = buffer.split_off(length);
    Some(std::mem::replace(buffer, rest))
}

fn checked(length: u32, limit: usize) -> Result<usize, TooLarge> {
    let length = length as usize;
    if length <= limit { Ok(length) } else { Err(TooLarge(length)) }
}

impl Decoder {
    /// Decodes bytes that were read from the socket. After an error, close the connection.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), TooLarge> {
        self.unframed.extend_from_slice(bytes);
        while let Some((id, length)) = number(&self.unframed, 0).zip(number(&self.unframed, 4)) {
            let length = FRAME_HEADER + checked(length, MAX_FRAME)?;
            let Some(frame) = split_front(&mut self.unframed, length) else { break };
            match id {
                1 => self.push_to(Caller::Runtime, &frame[FRAME_HEADER..])?,
                2 => self.push_to(Caller::Plugin, &frame[FRAME_HEADER..])?,
                _ => {}
            }
        }
        Ok(())
    }

    fn push_to(&mut self, caller: Caller, bytes: &[u8]) -> Result<(), TooLarge> {
        let stream = &mut self.streams[caller as usize - 1];
        stream.extend_from_slice(bytes);
        while let Some((length, call)) = number(stream, 0).zip(number(stream, 4)) {
            let Some(mut body) = split_front(stream, HEADER + checked(length, MAX_BODY)?) else {
                break;
            };
            let kind = body[8];
            body.drain(..HEADER);
            // Type 3 is the data of a streaming call. NRI has no such calls, so it is skipped.
            if matches!(kind, 1 | 2) {
                self.whole.push_back(Message { caller, call, is_request: kind == 1, body });
            }
        }
        Ok(())
    }

    /// Removes and returns the oldest complete message.
    pub fn pop(&mut self) -> Option<Message> {
        self.whole.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(id: u32, payload: &[u8]) -> Vec<u8> {
        [&id.to_be_bytes(), &u32::try_from(payload.len()).unwrap().to_be_bytes(), payload].concat()
    }

    #[test]
    fn a_reply_is_a_frame_for_the_header_and_one_for_the_body() {
        let mut message =
            Message { caller: Caller::Runtime, call: 7, is_request: false, body: vec![9; 3] };
        let expected = [frame(1, &[0, 0, 0, 3, 0, 0, 0, 7, 2, 0]), frame(1, &[9; 3])].concat();
        assert_eq!(message.encode(), expected);
        message.body.clear();
        assert_eq!(message.encode(), frame(1, &[0, 0, 0, 0, 0, 0, 0, 7, 2, 0]));
    }

    #[test]
    fn a_length_past_the_limit_is_refused_before_its_bytes_come() {
        assert_eq!(Decoder::default().push(&[0, 0, 0, 1, 2, 0, 0, 0]), Err(TooLarge(32 << 20)));
        let header = [0, 0x50, 0, 0, 0, 0, 0, 1, 1, 0];
        assert_eq!(Decoder::default().push(&frame(1, &header)), Err(TooLarge(5 << 20)));
    }

    proptest! {
        #[test]
        fn a_message_survives_any_framing(body: Vec<u8>, per_frame in 1..40_usize, per_read in 1..40_usize) {
            let length = u32::try_from(body.len()).unwrap().to_be_bytes();
            let stream = [&length[..], &[0, 0, 0, 3, 1, 0], &body].concat().repeat(2);
            let noisy = stream.chunks(per_frame).flat_map(|part| [frame(1, part), frame(9, part)].concat());
            let mut decoder = Decoder::default();
            noisy.collect::<Vec<_>>().chunks(per_read).try_for_each(|bytes| decoder.push(bytes))?;
            let message = Message { caller: Caller::Runtime, call: 3, is_request: true, body };
            prop_assert_eq!(decoder.whole, vec![message; 2]);
        }

        #[test]
        fn noise_gives_no_more_than_it_holds(noise in prop::collection::vec(0..3_u8, 0..200)) {
            let mut decoder = Decoder::default();
            let _ = decoder.push(&frame(1, &noise)).and_then(|()| decoder.push(&noise));
            let taken: usize = decoder.whole.iter().map(|message| HEADER + message.body.len()).sum();
            prop_assert!(taken <= 2 * noise.len());
        }
    }
}
