//! What a message sender and its receiver add to rdma_cm's private data and to each SEND.
//!
//! A *session* is one sender's numbered messages, over however many connections.

use core::net::Ipv6Addr;

use crate::header::{get, put};

/// It starts both ends' private data. Its last byte is the version.
const MAGIC: [u8; 8] = *b"rfx-msg\x01";

/// The private data of a sender's request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Greeting {
    pub session: u64,
    /// The oldest message that has no verdict, or else the next.
    pub first: u64,
}

impl Greeting {
    pub fn parse(private: &[u8]) -> Option<Self> {
        let bytes = private.first_chunk::<24>().filter(|bytes| bytes.starts_with(&MAGIC))?;
        Some(Self { session: get(bytes, 8), first: get(bytes, 16) })
    }

    pub fn encode(&self) -> [u8; 24] {
        let mut bytes = [0; _];
        bytes[..8].copy_from_slice(&MAGIC);
        put(&mut bytes, 8, self.session);
        put(&mut bytes, 16, self.first);
        bytes
    }
}

/// The private data of a receiver's acceptance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Welcome {
    /// It stays the same for as long as the receiver remembers the session.
    pub epoch: u64,
    /// The longest message, and how many messages and bytes may be without a verdict.
    pub max_len: u32,
    pub window: u32,
    pub window_bytes: u32,
    /// The receiver's addresses, in the form of GIDs, and then zeros.
    pub addresses: [Ipv6Addr; Self::ADDRESSES],
}

impl Welcome {
    pub const ADDRESSES: usize = 10;
    const LEN: usize = 28 + 16 * Self::ADDRESSES;

    pub fn parse(private: &[u8]) -> Option<Self> {
        let bytes = private.first_chunk::<{ Self::LEN }>().filter(|it| it.starts_with(&MAGIC))?;
        let welcome = Self {
            epoch: get(bytes, 8),
            max_len: get(bytes, 16),
            window: get(bytes, 20),
            window_bytes: get(bytes, 24),
            addresses: core::array::from_fn(|index| bytes[28..].as_chunks::<16>().0[index].into()),
        };
        (1..=Label::MAX_WINDOW).contains(&welcome.window).then_some(welcome)
    }

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; _];
        bytes[..8].copy_from_slice(&MAGIC);
        put(&mut bytes, 8, self.epoch);
        put(&mut bytes, 16, self.max_len);
        put(&mut bytes, 20, self.window);
        put(&mut bytes, 24, self.window_bytes);
        for (field, address) in bytes[28..].chunks_mut(16).zip(self.addresses) {
            field.copy_from_slice(&address.octets());
        }
        bytes
    }
}

/// What a SEND of a session is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its payload is a message.
    Message,
    /// It has no payload, and asks for the verdict of the message with its number. If that has not
    /// arrived, it is never to be delivered.
    Withdrawal,
    /// Its payload is the identity of any message, whose verdict it asks for.
    Question,
}

/// The immediate of a SEND.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub purpose: Purpose,
    /// How many before it had no verdict at the sender. The receiver can forget all earlier ones.
    pub open: u16,
    /// The low bits of its number.
    pub number: u16,
}

impl Label {
    pub const MAX_WINDOW: u32 = 1 << 14;
    const PURPOSES: [Purpose; 3] = [Purpose::Message, Purpose::Withdrawal, Purpose::Question];

    pub fn parse(immediate: u32) -> Option<Self> {
        let purpose = *Self::PURPOSES.get((immediate >> 30) as usize)?;
        let open = ((immediate >> 16) % Self::MAX_WINDOW) as u16;
        Some(Self { purpose, open, number: immediate as u16 })
    }

    pub fn encode(self) -> u32 {
        (self.purpose as u32) << 30 | u32::from(self.open) << 16 | u32::from(self.number)
    }
}
