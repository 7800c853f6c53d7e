//! What an XRC target asks of the process that has a request's queue, and with it the memory.
//!
//! The connection stays in one process, which runs the responder. Only the accesses go to the other.

use std::sync::{Arc, OnceLock};

use bytes::{Buf, BufMut};

use crate::{Access, Atomic, Completion, Fault, Kind, Remote, Sge, Status};

/// One access, about one queue. Most are those of a [`Host`](crate::Host).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Question {
    /// Whether the queue exists.
    Select,
    /// The other process keeps the receive, and answers with its length.
    TakeReceive,
    /// Places bytes at an offset of that receive.
    Fill(u32, Vec<u8>),
    /// Completes that receive. The other process supplies its id.
    Complete(Completion),
    Check(Sge, Access),
    CheckKey(u32, Access),
    /// It is answered with the bytes, of which there are at most [`Self::MAX_BYTES`].
    Read(Sge),
    Write(Remote, Vec<u8>),
    Store(Remote, [u8; 8]),
    /// It is answered with the original value.
    Atomic(Remote, Atomic),
    Invalidate(u32),
}

/// A number is eight bytes, in the host's order.
pub type RelayedAnswer = Result<Vec<u8>, Fault>;

/// Where the answer to a question will appear.
pub type Ticket = Arc<OnceLock<RelayedAnswer>>;

/// How a receive can end.
const STATUSES: [Status; 4] =
    [Status::Success, Status::LocalLength, Status::LocalProtection, Status::Flushed];

impl Question {
    /// The most bytes of memory in a question or an answer.
    pub const MAX_BYTES: u32 = 32 << 10;

    /// Appends a tag, four numbers, and any bytes.
    pub fn encode(&self, into: &mut Vec<u8>) {
        let optional = |value: Option<u32>| value.map_or(u64::MAX, u64::from);
        let (tag, numbers, bytes): (u8, [u64; 4], &[u8]) = match *self {
            Self::Select => (0, [0; 4], &[]),
            Self::TakeReceive => (1, [0; 4], &[]),
            Self::Fill(offset, ref bytes) => (2, [offset.into(), 0, 0, 0], bytes),
            Self::Complete(Completion {
                kind,
                status,
                len,
                solicited,
                immediate,
                invalidated,
                ..
            }) => {
                let numbers =
                    [status as u64, len.into(), optional(immediate), optional(invalidated)];
                (3, numbers, &[(kind == Kind::ReceiveWrite).into(), solicited.into()])
            }
            Self::Check(Sge { addr, len, key }, access) => {
                (4, [key.into(), addr, len.into(), access.bits().into()], &[])
            }
            Self::CheckKey(key, access) => (5, [key.into(), 0, 0, access.bits().into()], &[]),
            Self::Read(Sge { addr, len, key }) => (6, [key.into(), addr, len.into(), 0], &[]),
            Self::Write(to, ref bytes) => (7, [to.key.into(), to.addr, 0, 0], bytes),
            Self::Store(to, ref word) => (8, [to.key.into(), to.addr, 0, 0], word),
            Self::Atomic(at, Atomic::FetchAdd(add)) => (9, [at.key.into(), at.addr, add, 0], &[]),
            Self::Atomic(at, Atomic::CompareSwap { compare, swap }) => {
                (10, [at.key.into(), at.addr, compare, swap], &[])
            }
            Self::Invalidate(key) => (11, [key.into(), 0, 0, 0], &[]),
        };
        into.put_u8(tag);
        numbers.into_iter().for_each(|number| into.put_u64_ne(number));
        into.put_slice(bytes);
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let tag = bytes.try_get_u8().ok()?;
        let mut number = || bytes.try_get_u64_ne().ok();
        let [a, b, c, d] = [number()?, number()?, number()?, number()?];
        let (key, access) = (a as u32, Access::from_bits_truncate(d as u32));
        let (place, range) = (Remote { addr: b, key }, Sge { addr: b, len: c as u32, key });
        Some(match (tag, bytes) {
            (0, []) => Self::Select,
            (1, []) => Self::TakeReceive,
            (2, _) => Self::Fill(a as u32, bytes.into()),
            (3, &[is_write, solicited]) => {
                let kind = if is_write == 0 { Kind::Receive } else { Kind::ReceiveWrite };
                let status = STATUSES.into_iter().find(|&status| status as u64 == a)?;
                Self::Complete(Completion {
                    immediate: c.try_into().ok(),
                    invalidated: d.try_into().ok(),
                    solicited: solicited != 0,
                    ..Completion::new(0, kind, status, b as u32)
                })
            }
            (4, []) => Self::Check(range, access),
            (5, []) => Self::CheckKey(key, access),
            (6, []) if range.len <= Self::MAX_BYTES => Self::Read(range),
            (7, _) => Self::Write(place, bytes.into()),
            (8, _) => Self::Store(place, bytes.try_into().ok()?),
            (9, []) => Self::Atomic(place, Atomic::FetchAdd(c)),
            (10, []) => Self::Atomic(place, Atomic::CompareSwap { compare: c, swap: d }),
            (11, []) => Self::Invalidate(key),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_question_comes_out_as_it_went_in_and_none_that_is_cut_short() {
        let (place, range) = (Remote { addr: 1 << 40, key: 7 }, Sge { addr: 9, len: 8, key: 7 });
        let written = Completion::new(0, Kind::ReceiveWrite, Status::Success, 5);
        let ended = STATUSES.map(|it| Question::Complete(Completion::new(0, Kind::Receive, it, 0)));
        let questions = [
            Question::Select,
            Question::TakeReceive,
            Question::Fill(3, vec![1, 2]),
            Question::Complete(Completion {
                immediate: Some(u32::MAX),
                solicited: true,
                ..written
            }),
            Question::Complete(Completion { invalidated: Some(0), ..written }),
            Question::Check(range, Access::REMOTE_READ),
            Question::CheckKey(7, Access::REMOTE_FLUSH),
            Question::Read(range),
            Question::Write(place, vec![3]),
            Question::Store(place, [4; 8]),
            Question::Atomic(place, Atomic::FetchAdd(u64::MAX)),
            Question::Atomic(place, Atomic::CompareSwap { compare: 1, swap: 2 }),
            Question::Invalidate(7),
        ];
        for question in questions.into_iter().chain(ended) {
            let mut bytes = Vec::new();
            question.encode(&mut bytes);
            assert_eq!(Question::decode(&bytes[..32]), None);
            assert_eq!(Question::decode(&bytes), Some(question));
        }
    }
}
