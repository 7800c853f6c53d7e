//! Models of requesters that we did not write. They share no code with rfx's own.
//!
//! PSNs are counted from [`START`], so they do not wrap here.

mod connectx;
mod rxe;
mod tests;

use rfx_transport::{Access, Atomic, Completion, Host, SendOp, Sge, Status, Time};
use rfx_wire::{AtomicEth, Mtu, Operation, Position, Reth};

pub use self::connectx::{ConnectX, Unknowns};
pub use self::rxe::Rxe;
use crate::harness::{Device, Owned, START};

pub trait Model {
    fn post(&mut self, work: Work);
    fn can_transmit(&self) -> bool;
    fn transmit(&mut self, now: Time, device: &Device) -> Option<Owned>;
    fn receive(&mut self, now: Time, device: &mut Device, response: &Owned);
    fn deadline(&self) -> Option<Time>;
    fn advance(&mut self, now: Time, device: &mut Device);
    /// Enters the error state, or flushes what was posted since.
    fn flush(&mut self, device: &mut Device);
    fn has_failed(&self) -> bool;

    /// The fault of its own that it has run into.
    fn bug(&self) -> Option<Bug> {
        None
    }

    /// How often it timed out before its timeout was over.
    fn early_timeouts(&self) -> u32 {
        0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bug {
    /// Its oldest message is acknowledged, yet it neither completes nor resends it.
    Hung,
    /// It sent an acknowledged message again, empty, and moved all later ones to other PSNs.
    Renumbered,
}

/// A signalled request with one buffer.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub id: u64,
    pub op: SendOp,
    pub local: Sge,
}

impl Work {
    fn is_read(&self) -> bool {
        matches!(self.op, SendOp::Read { .. })
    }

    fn fetches(&self) -> bool {
        matches!(self.op, SendOp::Read { .. } | SendOp::Atomic { .. })
    }

    /// The request that goes on from byte `offset`. `opens` says that it starts a message.
    fn request(&self, device: &Device, mtu: Mtu, number: i32, offset: u32, opens: bool) -> Owned {
        let left = self.local.len - offset;
        let position = Position::new(opens, left <= mtu.bytes());
        let start = self.local.addr as usize + offset as usize;
        let bytes = &device.memory[start..][..left.min(mtu.bytes()) as usize];
        let reth = |addr: u64, rkey| Reth { addr: addr + u64::from(offset), rkey, len: left };

        let psn = START + number.cast_unsigned();
        let mut packet;
        match self.op {
            SendOp::Send { immediate } => {
                packet = Owned::new(Operation::send(position, immediate.is_some()), psn, bytes);
                packet.headers.immediate = immediate.filter(|_| position.is_last());
            }
            SendOp::Write { to, immediate } => {
                packet = Owned::new(Operation::write(position, immediate.is_some()), psn, bytes);
                packet.headers.reth = opens.then(|| reth(to.addr, to.key));
                packet.headers.immediate = immediate.filter(|_| position.is_last());
            }
            SendOp::Read { from } => {
                packet = Owned::new(Operation::ReadRequest, psn, &[]);
                packet.headers.reth = Some(reth(from.addr, from.key));
            }
            SendOp::Atomic { at, op } => {
                let (operation, swap_or_add, compare) = match op {
                    Atomic::FetchAdd(add) => (Operation::FetchAdd, add, 0),
                    Atomic::CompareSwap { compare, swap } => {
                        (Operation::CompareSwap, swap, compare)
                    }
                };
                packet = Owned::new(operation, psn, &[]);
                let (addr, rkey) = (at.addr, at.key);
                packet.headers.atomic = Some(AtomicEth { addr, rkey, swap_or_add, compare });
            }
            other => unreachable!("the modelled peers post no {other:?}"),
        }
        packet.headers.bth.ack_req = packet.operation().position().is_last();
        packet
    }

    /// Stores a result at byte `offset`. Returns its length, or `None` if it does not belong here.
    fn store(&self, device: &mut Device, offset: u32, result: &Owned) -> Option<u32> {
        let original = result.headers.atomic_ack.map(u64::to_ne_bytes);
        let bytes = original.as_ref().map_or(&result.payload[..], |bytes| bytes);
        let len = bytes.len() as u32;
        if !self.fetches() || self.is_read() == original.is_some() || offset + len > self.local.len
        {
            return None;
        }
        if len > 0 {
            let addr = self.local.addr + u64::from(offset);
            device.write(self.local.key, addr, bytes, Access::LOCAL_WRITE).ok()?;
        }
        Some(len)
    }

    fn complete(&self, device: &mut Device, status: Status) {
        let kind = self.op.kind();
        let Self { id, local: Sge { len, .. }, .. } = *self;
        let (immediate, solicited, held) = (None, false, None);
        device.sends.push_back(Completion {
            is_receive: false,
            reason: 0,
            id,
            kind,
            status,
            len,
            immediate,
            solicited,
            held,
            invalidated: None,
            source: None,
        });
    }
}

/// What a NAK that ends the connection becomes. `None` for a sequence NAK.
fn fatal_status(nak: rfx_wire::Nak) -> Option<Status> {
    match nak {
        rfx_wire::Nak::Sequence => None,
        rfx_wire::Nak::InvalidRequest => Some(Status::RemoteInvalidRequest),
        rfx_wire::Nak::RemoteAccess => Some(Status::RemoteAccess),
        rfx_wire::Nak::RemoteOperation => Some(Status::RemoteOperation),
    }
}
