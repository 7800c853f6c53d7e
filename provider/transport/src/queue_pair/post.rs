//! Checking work, and adding it to the send and receive queues.

use std::hint::cold_path;

use rfx_wire::{Marks, Service};

use super::{QueuePair, State};
use crate::limits::MAX_MESSAGE;
use crate::{Completion, Data, Host, ReceiveRequest, SendOp, SendRequest, Status, Target, Time};

/// Why work was not posted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    #[error("the queue is full")]
    Full,
    #[error("{0}")]
    Invalid(&'static str),
}

#[inline(always)]
fn refuse<T>(why: &'static str) -> Result<T, PostError> {
    cold_path();
    Err(PostError::Invalid(why))
}

impl QueuePair {
    pub fn post_send(
        &mut self,
        host: &mut impl Host,
        request: SendRequest,
    ) -> Result<(), PostError> {
        self.post_send_to(host, request, Target::Peer)
    }

    #[inline(always)]
    pub fn post_send_to(
        &mut self,
        host: &mut impl Host,
        request: SendRequest,
        target: Target,
    ) -> Result<(), PostError> {
        let len = self.check_send(&request)?;
        match (self.service, target) {
            (Service::Rc | Service::Uc, Target::Peer)
            | (Service::Xrc, Target::Srq(_))
            | (Service::Ud, Target::Datagram { .. }) => {}
            _ if request.op.is_local() => {}
            _ => {
                return refuse("the destination does not suit this type of queue pair");
            }
        }
        // Nothing that could unwind is called while `request` is alive. The compiler would have to
        // keep a copy in memory to drop, and could not build it in its place in the queue.
        if self.state == State::Error {
            cold_path();
            let flushed = Completion::new(request.id, request.op.kind(), Status::Flushed, 0);
            drop(request);
            let _ = host.complete(flushed);
            return Ok(());
        }
        if self.requester.outstanding() >= self.capacity.sends as usize {
            cold_path();
            return Err(PostError::Full);
        }
        self.requester.as_usual().post(&self.params, request, target, len);
        if !self.responder.is_usual() && !self.marks().is_empty() {
            return self.mark_newest(host);
        }
        Ok(())
    }

    #[inline(never)]
    fn mark_newest(&mut self, host: &mut impl Host) -> Result<(), PostError> {
        // Checked after the fact, so that work without marks does not pay for it.
        if !self.has_room_for_replies() {
            self.requester.withdraw_newest();
            return Err(PostError::Full);
        }
        let marks = self.marks();
        // The peer may have connected long after our last ask.
        if marks.contains(Marks::REQUIRE_COMMIT) && !self.negotiation.tags.are_confirmed() {
            self.expect_anything();
            self.negotiation.start();
        }
        self.requester.mark_newest(host, marks);
        Ok(())
    }

    /// No reply is ever dropped. So a program that leaves a send queue's worth of them untaken can
    /// ask for no more, which keeps them below twice that.
    #[inline]
    fn has_room_for_replies(&self) -> bool {
        !self.responder.gate.settings().replies
            || self.requester.kept_replies() < self.capacity.sends.max(1) as usize
    }

    /// What a request that is posted now asks of the peer.
    #[inline(always)]
    pub(super) fn marks(&self) -> Marks {
        self.floor.raise(*self.responder.gate.settings()).marks()
    }

    /// Checks that all of `requests` could be posted, given suitable targets.
    #[inline]
    pub fn admits<'a>(
        &self,
        requests: impl Iterator<Item = &'a SendRequest>,
    ) -> Result<(), PostError> {
        let mut outstanding = self.requester.outstanding();
        for request in requests {
            self.check_send(request)?;
            outstanding += 1;
        }
        let fits = outstanding <= self.capacity.sends as usize
            && (self.responder.is_usual() || self.has_room_for_replies());
        if fits { Ok(()) } else { Err(PostError::Full) }
    }

    /// Returns the message's length.
    #[inline(always)]
    fn check_send(&self, request: &SendRequest) -> Result<u32, PostError> {
        if !matches!(self.state, State::Rts | State::Sqd | State::Error) {
            return refuse("the queue pair is not ready to send");
        }
        if !request.op.is_offered_by(self.service) {
            return refuse("this type of queue pair does not offer the operation");
        }
        let len = match &request.data {
            // The value is part of the request, and takes none of the room for inline data.
            Data::Inline(bytes) if matches!(request.op, SendOp::AtomicWrite { .. }) => {
                bytes.len() as u64
            }
            Data::Inline(_) if request.op.has_result() => {
                return refuse("a READ or atomic cannot be inline");
            }
            Data::Inline(bytes) if bytes.len() > self.capacity.inline_bytes as usize => {
                return refuse("more inline data than the queue pair was created for");
            }
            Data::Registered(list) if list.entries().len() > self.capacity.send_sges as usize => {
                return refuse("more buffers in a send than the queue pair was created for");
            }
            Data::Chunks(_) if self.service != Service::Uc => {
                return refuse("only a UC queue pair can write in chunks");
            }
            Data::Chunks(chunks) => chunks.bytes(),
            Data::Inline(bytes) => bytes.len() as u64,
            Data::Registered(list) => list.bytes(),
        };
        if self.service == Service::Ud && len > self.params.mtu.bytes().into() {
            return refuse("a datagram can be at most as long as the port's MTU");
        }
        if matches!(request.op, SendOp::Flush { .. }) && len != 0 {
            return refuse("a flush has no buffers");
        }
        if matches!(request.op, SendOp::AtomicWrite { .. }) && len != 8 {
            return refuse("an atomic write takes exactly 8 bytes");
        }
        // As with rxe, the result takes the start of a longer buffer.
        if matches!(request.op, SendOp::Atomic { .. }) {
            return if len < 8 { refuse("an atomic needs a buffer of 8 bytes") } else { Ok(8) };
        }
        if len > MAX_MESSAGE.into() {
            return refuse("a message can be at most 2 GiB long");
        }
        Ok(len as u32)
    }

    pub fn post_receive(
        &mut self,
        now: Time,
        host: &mut impl Host,
        request: ReceiveRequest,
    ) -> Result<(), PostError> {
        if self.queue_receive(request)? {
            self.use_receives(now, host);
        }
        Ok(())
    }

    /// The half of [`Self::post_receive`] that needs no host. If it returns true, something is
    /// waiting for the receive, and [`Self::use_receives`] must follow.
    #[inline(always)]
    pub fn queue_receive(&mut self, request: ReceiveRequest) -> Result<bool, PostError> {
        if self.state == State::Reset {
            return refuse("the queue pair is in the reset state");
        }
        if request.buffers.entries().len() > self.capacity.receive_sges as usize {
            return refuse("more buffers in a receive than the queue pair was created for");
        }
        if self.responder.receives.len() >= self.capacity.receives as usize {
            cold_path();
            return Err(PostError::Full);
        }
        self.responder.as_usual().receives.push_back(request);
        Ok(!self.responder.is_usual()
            && (self.responder.has_backlog() || self.responder.is_closed()))
    }
}
