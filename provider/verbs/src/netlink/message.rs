//! Netlink's framing: messages, and the attributes in them.

use std::io;

use crate::boundary::{Errno, Result};

const HEADER: usize = 16;
/// `RDMA_NL_NLDEV`, in the upper bits of a message's type.
const DEVICE_CLIENT: u16 = 5 << 10;
const COMMAND: u16 = (1 << 10) - 1;
const ERROR: u16 = libc::NLMSG_ERROR as u16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const MULTI: u16 = libc::NLM_F_MULTI as u16;
/// No reader's buffer is smaller.
const DATAGRAM: usize = 4096;

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The attributes of one message.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Body(Vec<u8>);

impl Body {
    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0"))
    }

    pub fn with_nested(self, kind: u16, inner: Self) -> Self {
        self.with(kind, inner.0)
    }

    pub fn get(&self, wanted: u16) -> Option<&[u8]> {
        let mut rest = &self.0[..];
        loop {
            let [len, kind] = [field(rest, 0)?, field(rest, 2)?].map(u16::from_ne_bytes);
            let value = rest.get(4..len.into())?;
            if kind & libc::NLA_TYPE_MASK as u16 == wanted {
                return Some(value);
            }
            rest = rest.get(usize::from(len).next_multiple_of(4)..)?;
        }
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        field(self.get(kind)?, 0).map(u32::from_ne_bytes)
    }
}

struct Message<'a> {
    kind: u16,
    flags: u16,
    sequence: u32,
    payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// The first in `bytes`, and what follows it.
    fn split(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let len = u32::from_ne_bytes(field(bytes, 0)?) as usize;
        let message = Self {
            kind: u16::from_ne_bytes(field(bytes, 4)?),
            flags: u16::from_ne_bytes(field(bytes, 6)?),
            sequence: u32::from_ne_bytes(field(bytes, 8)?),
            payload: bytes.get(HEADER..len)?,
        };
        Some((message, bytes.get(len.next_multiple_of(4)..).unwrap_or_default()))
    }

    fn encode(&self, port: u32) -> Vec<u8> {
        let len = ((HEADER + self.payload.len()) as u32).to_ne_bytes();
        let (kind, flags) = (self.kind.to_ne_bytes(), self.flags.to_ne_bytes());
        [&len[..], &kind, &flags, &self.sequence.to_ne_bytes(), &port.to_ne_bytes(), self.payload]
            .concat()
    }
}

/// Adds what a datagram of the kernel's holds to `bodies`, and returns whether the answer is whole.
pub fn collect(mut datagram: &[u8], bodies: &mut Vec<Body>) -> io::Result<bool> {
    while let Some((message, rest)) = Message::split(datagram) {
        if matches!(message.kind, ERROR | DONE) {
            let status = field(message.payload, 0).map_or(0, i32::from_ne_bytes);
            return if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(true) };
        }
        bodies.push(Body(message.payload.into()));
        if message.flags & MULTI == 0 {
            return Ok(true);
        }
        datagram = rest;
    }
    Ok(false)
}

/// A request about devices.
pub struct Request {
    pub command: u16,
    pub body: Body,
    header: [u8; HEADER],
    flags: u16,
    sequence: u32,
}

impl Request {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (Message { kind, flags, sequence, payload }, _) = Message::split(bytes)?;
        let (command, body, header) = (kind & COMMAND, Body(payload.into()), field(bytes, 0)?);
        (kind & !COMMAND == DEVICE_CLIENT).then_some(Self {
            command,
            body,
            header,
            flags,
            sequence,
        })
    }

    pub fn is_dump(&self) -> bool {
        self.has(libc::NLM_F_DUMP)
    }

    fn has(&self, flags: i32) -> bool {
        i32::from(self.flags) & flags == flags
    }

    /// The datagrams in which a kernel would give `answer` to the socket at `port`.
    pub fn reply(&self, port: u32, answer: Result<Vec<Body>>) -> Vec<Vec<u8>> {
        let message = |kind, flags, payload: &[u8]| {
            Message { kind, flags, sequence: self.sequence, payload }.encode(port)
        };
        let status = |errno: i32| {
            message(
                ERROR,
                libc::NLM_F_CAPPED as u16,
                &[&(-errno).to_ne_bytes()[..], &self.header].concat(),
            )
        };
        let bodies = match answer {
            Ok(bodies) => bodies,
            Err(Errno(errno)) => return vec![status(errno)],
        };
        let mut datagrams: Vec<Vec<u8>> = Vec::new();
        for Body(body) in bodies {
            let next = message(
                DEVICE_CLIENT | self.command,
                if self.is_dump() { MULTI } else { 0 },
                &body,
            );
            match datagrams.last_mut().filter(|last| last.len() + next.len() <= DATAGRAM) {
                Some(last) => last.extend(next),
                None => datagrams.push(next),
            }
        }
        if self.is_dump() {
            datagrams.push(message(DONE, MULTI, &[0; 4]));
        } else if self.has(libc::NLM_F_ACK) {
            datagrams.push(status(0));
        }
        datagrams
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dump_request(payload: &[u8]) -> Vec<u8> {
        let flags = libc::NLM_F_DUMP as u16;
        Message { kind: DEVICE_CLIENT | 1, flags, sequence: 7, payload }.encode(0)
    }

    #[test]
    fn a_long_dump_comes_in_datagrams_that_any_reader_takes() {
        let bodies: Vec<_> = (0..200u32)
            .map(|n| Body::default().with(1, n.to_ne_bytes()).with_text(2, "name"))
            .collect();
        let datagrams = Request::parse(&dump_request(&[])).unwrap().reply(9, Ok(bodies.clone()));
        assert!(datagrams.iter().all(|datagram| datagram.len() <= DATAGRAM));
        let mut read = Vec::new();
        let ends: Vec<_> = datagrams.iter().map(|it| collect(it, &mut read).unwrap()).collect();
        assert_eq!((ends, read), (vec![false, false, true], bodies));
    }

    #[test]
    fn a_request_that_is_cut_short_or_has_an_empty_attribute_is_harmless() {
        let whole = dump_request(&Body::default().with(1, [1; 4]).0);
        assert!((0..whole.len()).all(|len| Request::parse(&whole[..len]).is_none()));
        assert_eq!(Request::parse(&dump_request(&[0; 8])).unwrap().body.number(1), None);
    }
}
