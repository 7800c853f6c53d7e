//! WRITEs to staged regions: each fills a shadow buffer, and reaches the region whole or never.
//!
//! The limit is per queue pair. So a WRITE waits only for verdicts on its own connection, whose
//! keep-alives already hold the peer, and no stalled peer can keep another from writing.

use std::collections::VecDeque;
use std::sync::Arc;

use rfx_wire::{Nak, PacketView, Reth};

use super::Responder;
use super::refusal::{DENIED, Refusal};
use crate::digest::{Sum, mismatch};
use crate::host::Context;
use crate::{Counter, Event, Host};

/// The bytes of a staged WRITE that has arrived in full.
pub type Shadow = Arc<Vec<u8>>;

#[derive(Debug)]
struct Whole {
    seq: u64,
    to: Reth,
    bytes: Shadow,
    sum: Option<Sum>,
}

#[derive(Debug, Default)]
pub(super) struct Shadows {
    filling: Vec<u8>,
    /// Of the packets in `filling`, if every one was checked.
    sum: Option<Sum>,
    /// Oldest first. A void one stays until the reset, since the program may still be reading it.
    undecided: VecDeque<Whole>,
    undecided_bytes: u64,
}

impl Shadows {
    /// Adds a packet's payload, and checks it where it now lies.
    #[inline(never)]
    pub fn append(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Event> {
        let start = self.filling.len();
        self.filling.extend_from_slice(packet.payload);
        let sum = cx.digest.checks(packet).then(|| Sum::of(&self.filling[start..]));
        self.sum = self.sum.zip(sum).map(|(before, sum)| before.then(sum));
        sum.map_or(Ok(()), |sum| sum.verify(cx.host, packet))
    }

    /// Keeps the WRITE that has just ended until the verdict on message `seq`.
    #[inline(never)]
    pub fn hold(&mut self, seq: u64, to: Reth) {
        let bytes = Arc::new(std::mem::take(&mut self.filling));
        self.undecided_bytes += u64::from(to.len);
        self.undecided.push_back(Whole { seq, to, bytes, sum: self.sum });
    }

    /// Publishes the WRITE that has just ended, which waits for no verdict.
    #[inline(never)]
    pub fn publish_now(&mut self, cx: &mut Context<impl Host>, to: Reth) -> Result<(), Refusal> {
        let bytes = std::mem::take(&mut self.filling);
        let published = publish(cx, to, &bytes, self.sum);
        cx.host.recycle(bytes);
        published
    }

    /// Lets go of those that have had their verdict.
    fn release_before(&mut self, host: &mut impl Host, seq: u64) {
        while let Some(whole) = self.undecided.pop_front_if(|whole| whole.seq < seq) {
            self.undecided_bytes -= u64::from(whole.to.len);
            if let Some(bytes) = Arc::into_inner(whole.bytes) {
                host.recycle(bytes);
            }
        }
    }

    fn find(&self, seq: u64) -> Option<&Whole> {
        self.undecided.get(self.undecided.binary_search_by_key(&seq, |whole| whole.seq).ok()?)
    }
}

impl Responder {
    /// Makes room for a staged WRITE of `len` bytes.
    pub(super) fn open_shadow(
        &mut self,
        cx: &mut Context<impl Host>,
        len: u32,
    ) -> Result<(), Refusal> {
        const TOO_LARGE: Refusal = Refusal::Fatal(Nak::RemoteOperation, Event::ShadowExhausted);
        let shadows = self.shadows.get_or_insert_default();
        shadows.release_before(cx.host, self.gate.oldest_number());
        let limit = self.gate.settings().shadow_limit;
        if len > limit {
            return Err(TOO_LARGE);
        }
        if shadows.undecided_bytes + u64::from(len) > limit.into() {
            return Err(Refusal::Wait);
        }
        shadows.filling = cx.host.spare_buffer(len as usize);
        shadows.sum = Some(Sum::default());
        shadows.filling.try_reserve_exact(len as usize).or(Err(TOO_LARGE))
    }

    /// The bytes of undecided message `seq`, if it is a staged WRITE.
    pub fn shadow(&self, seq: u64) -> Option<Shadow> {
        Some(self.shadows.as_ref()?.find(seq)?.bytes.clone())
    }

    /// Publishes the oldest undecided message if it is staged, as the first step of its commit.
    #[inline]
    pub(super) fn publish_oldest(&mut self, cx: &mut Context<impl Host>) -> Result<(), Nak> {
        let Some(shadows) = &mut self.shadows else { return Ok(()) };
        let seq = self.gate.oldest_number();
        let Some(whole) = shadows.find(seq) else { return Ok(()) };
        if let Err(Refusal::Fatal(nak, event)) = publish(cx, whole.to, &whole.bytes, whole.sum) {
            cx.host.raise(event);
            return Err(nak);
        }
        shadows.release_before(cx.host, seq + 1);
        Ok(())
    }
}

/// Copies `bytes` to the region in one step. With `sum`, it then checks them where they lie.
fn publish(
    cx: &mut Context<impl Host>,
    to: Reth,
    bytes: &[u8],
    sum: Option<Sum>,
) -> Result<(), Refusal> {
    let (mut found, mtu) = (Sum::default(), cx.params.mtu.bytes() as usize);
    let mut inspect = |placed: &[u8]| {
        found = placed.chunks(mtu).fold(found, |before, payload| before.then(Sum::of(payload)));
    };
    let inspect = sum.map(|_| &mut inspect as &mut dyn FnMut(&[u8]));
    cx.host.publish(to.rkey, to.addr, bytes, inspect).or(Err(DENIED))?;
    if sum.is_some_and(|sum| sum != found) {
        // The region has changed, so the peer must not hear that nothing happened.
        return Err(Refusal::Fatal(Nak::InvalidRequest, mismatch(cx.host)));
    }
    cx.host.count(Counter::Published);
    Ok(())
}
