//! Executing a request whose XRC queue is in another process of this host.
//!
//! The usual code runs, on a [`Host`] that turns each access into a [`Question`]. One that has no
//! answer yet fails the attempt, and the packet waits in the backlog. The next attempt finds the
//! answers so far, and gets one step further. Nothing blocks, so that process may even be stopped.

use rfx_wire::{Extension, PacketView, Reth};

use super::Responder;
use super::refusal::{DENIED, Refusal};
use crate::host::Context;
use crate::relay::{Question, Ticket};
use crate::seq::Seq;
use crate::{
    Access, Arrival, Atomic, Completion, Counter, Event, Fault, Host, Overrun, ReceiveRequest,
    Remote, Sge, Time,
};

/// What has been asked for the next packet.
pub(super) type Asked = Vec<(Question, Ticket)>;

impl Responder {
    #[inline(never)]
    pub(super) fn execute_elsewhere(
        &mut self,
        cx: &mut Context<impl Host>,
        srq: u32,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let Context { now, service, params, negotiation, digest, .. } = *cx;
        let asked = std::mem::take(&mut self.asked);
        let host = &mut Relay { host: cx.host, srq, asked, is_waiting: false };
        // A queue that is gone must not pass for one that has no receive.
        let selects = packet.is_first() || packet.has(Extension::Immediate);
        let outcome = if selects && host.ask(Question::Select).is_err() {
            Err(DENIED)
        } else {
            let mut cx =
                Context { now, service, params, negotiation, digest, host, is_usual: false };
            self.execute_admitted(&mut cx, packet)
        };
        if host.asked.iter().any(|(question, _)| *question == Question::TakeReceive) {
            self.lender = Some(srq);
        }
        if !host.is_waiting {
            return outcome;
        }
        self.asked = std::mem::take(&mut host.asked);
        Err(Refusal::Occupied)
    }

    /// For a connection that has ended. The other process ignores it unless it has lent a receive.
    pub(super) fn return_receive(&mut self, host: &mut impl Host) {
        if let Some(srq) = self.lender.take() {
            host.ask_elsewhere(srq, &Question::Complete(Completion::flushed_receive(0)));
        }
    }

    /// No hold limit applies to the wait for another process: it answers unless it is stopped.
    pub(super) fn renew_wait(&mut self, now: Time) {
        if !self.asked.is_empty() {
            self.blocked_since = self.blocked_since.and(Some(now));
        }
    }
}

struct Relay<'a, H> {
    host: &'a mut H,
    srq: u32,
    asked: Asked,
    /// The attempt has failed only for lack of an answer.
    is_waiting: bool,
}

impl<H: Host> Relay<'_, H> {
    /// No question is put twice, since most have an effect.
    fn ask(&mut self, question: Question) -> Result<&[u8], Fault> {
        if self.is_waiting {
            return Err(Fault);
        }
        let place =
            self.asked.iter().position(|(asked, _)| *asked == question).unwrap_or_else(|| {
                let ticket = self.host.ask_elsewhere(self.srq, &question);
                self.asked.push((question, ticket));
                self.asked.len() - 1
            });
        let answer = self.asked[place].1.get();
        self.is_waiting = answer.is_none();
        answer.and_then(|answer| answer.as_deref().ok()).ok_or(Fault)
    }

    fn ask_for_number(&mut self, question: Question) -> Result<u64, Fault> {
        self.ask(question)?.try_into().map(u64::from_ne_bytes).or(Err(Fault))
    }
}

impl<H: Host> Host for Relay<'_, H> {
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.ask(Question::Check(Sge { addr, len, key }, access)).map(drop)
    }

    fn check_key(&mut self, key: u32, access: Access) -> Result<(), Fault> {
        self.ask(Question::CheckKey(key, access)).map(drop)
    }

    /// Only a digest reads while a request is executed, and XRC has none. See [`ReadAhead`].
    fn read(&mut self, _: u32, _: u64, _: &mut [u8], _: Access) -> Result<(), Fault> {
        Err(Fault)
    }

    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], _: Access) -> Result<(), Fault> {
        self.ask(Question::Write(Remote { addr, key }, bytes.into())).map(drop)
    }

    fn store(&mut self, key: u32, addr: u64, word: [u8; 8]) -> Result<(), Fault> {
        self.ask(Question::Store(Remote { addr, key }, word)).map(drop)
    }

    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        self.ask_for_number(Question::Atomic(Remote { addr, key }, op))
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        self.ask(Question::Invalidate(key)).map(drop)
    }

    /// It stands for the real one, and its addresses are offsets in that.
    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        let len = self.ask_for_number(Question::TakeReceive).ok()?.try_into().unwrap_or(u32::MAX);
        Some(ReceiveRequest {
            id: 0,
            buffers: [Sge { addr: 0, len, key: 0 }].into_iter().collect(),
        })
    }

    fn write_receive(&mut self, _: u32, offset: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.ask(Question::Fill(offset as u32, bytes.into())).map(drop)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.ask(Question::Complete(completion)).map(drop).or(Err(Overrun))
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.host.arrive(arrival);
    }

    fn raise(&mut self, event: Event) {
        self.host.raise(event);
    }

    fn count(&mut self, counter: Counter) {
        self.host.count(counter);
    }
}

/// The next bytes of a READ's response, on their way from the other process.
#[derive(Debug, Default)]
pub(super) struct ReadAhead(Option<Piece>);

#[derive(Debug)]
struct Piece {
    /// The READ's first packet.
    of: Seq,
    offset: u32,
    len: u32,
    ticket: Ticket,
}

impl ReadAhead {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.0.as_ref().is_some_and(|piece| piece.ticket.get().is_none())
    }

    /// The `len` bytes at `offset` of the READ that starts at packet `of`, if they have come.
    pub fn get(
        &mut self,
        host: &mut impl Host,
        (srq, reth, of): (u32, Reth, Seq),
        offset: u32,
        len: u32,
    ) -> Option<Result<&[u8], Fault>> {
        let has_them = |piece: &Piece| {
            piece.of == of && piece.offset <= offset && offset + len <= piece.offset + piece.len
        };
        if !self.0.as_ref().is_some_and(has_them) {
            let (addr, len) =
                (reth.addr.wrapping_add(offset.into()), Question::MAX_BYTES.min(reth.len - offset));
            let ticket =
                host.ask_elsewhere(srq, &Question::Read(Sge { addr, len, key: reth.rkey }));
            self.0 = Some(Piece { of, offset, len, ticket });
        }
        let piece = self.0.as_ref()?;
        let bytes = piece.ticket.get()?.as_deref().ok();
        let start = (offset - piece.offset) as usize;
        Some(bytes.and_then(|bytes| bytes.get(start..start + len as usize)).ok_or(Fault))
    }
}

#[cfg(test)]
mod tests {
    use rfx_wire::{Bth, Headers, Mtu, Opcode, Operation, Packet, Position, Psn, Qpn, Service};

    use super::*;
    use crate::{Capacity, Params, QueuePair, State};

    /// A host whose every queue is elsewhere, and which leaves the answers to the test.
    #[derive(Default)]
    struct Asking(Asked);

    impl Host for Asking {
        fn is_elsewhere(&self, _: u32) -> bool {
            true
        }

        fn ask_elsewhere(&mut self, _: u32, question: &Question) -> Ticket {
            let ticket = Ticket::default();
            self.0.push((question.clone(), ticket.clone()));
            ticket
        }

        fn check(&mut self, _: u32, _: u64, _: u32, _: Access) -> Result<(), Fault> {
            unreachable!()
        }

        fn read(&mut self, _: u32, _: u64, _: &mut [u8], _: Access) -> Result<(), Fault> {
            unreachable!()
        }

        fn write(&mut self, _: u32, _: u64, _: &[u8], _: Access) -> Result<(), Fault> {
            unreachable!()
        }

        fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
            unreachable!()
        }

        fn complete(&mut self, _: Completion) -> Result<(), Overrun> {
            unreachable!()
        }

        fn arrive(&mut self, _: Arrival) {}

        fn raise(&mut self, _: Event) {}
    }

    struct Target(QueuePair, Asking);

    impl Target {
        fn new() -> Self {
            let capacity =
                Capacity { sends: 0, receives: 0, send_sges: 0, receive_sges: 0, inline_bytes: 0 };
            let (mut qp, mut host) =
                (QueuePair::with_service(Service::Xrc, capacity), Asking::default());
            qp.params =
                Params { mtu: Mtu::B256, access: Access::REMOTE_WRITE, ..Params::default() };
            qp.enter(&mut host, State::Init);
            qp.enter(&mut host, State::Rtr);
            Self(qp, host)
        }

        fn receive(&mut self, psn: u32, operation: Operation, rest: impl FnOnce(&mut Headers)) {
            let bth = Bth::new(Opcode::new(Service::Xrc, operation), Qpn::new(2), Psn::new(psn));
            let mut headers = Headers { xrceth: Some(7), ..bth.into() };
            rest(&mut headers);
            let packet = Packet { headers, payload: &[0; 256] };
            packet.with_view(|packet| self.0.receive(Time(0), &mut self.1, packet));
        }

        /// Answers each question in turn, as long as `answer` has one for it.
        fn answer(&mut self, answer: impl Fn(&Question) -> Option<Result<(), Fault>>) {
            while let Some((question, ticket)) = self.1.0.last().filter(|it| it.1.get().is_none())
                && let Some(answer) = answer(question)
            {
                ticket.set(answer.map(|()| Vec::new())).unwrap();
                self.0.use_receives(Time(0), &mut self.1);
            }
        }
    }

    #[test]
    fn a_write_with_immediate_fails_if_its_queue_goes_away_half_way() {
        let mut target = Target::new();
        let reth = Some(Reth { addr: 0, rkey: 1, len: 512 });
        target.receive(0, Operation::write(Position::First, false), |it| it.reth = reth);
        target.answer(|_| Some(Ok(())));
        assert_eq!((target.0.state(), target.0.has_backlog()), (State::Rtr, false));
        target.receive(1, Operation::write(Position::Last, true), |it| it.immediate = Some(1));
        target.answer(|_| Some(Err(Fault)));
        assert_eq!(target.0.state(), State::Error);
    }

    #[test]
    fn a_receive_that_is_on_its_way_is_flushed_when_the_connection_ends() {
        for ending in [State::Error, State::Reset] {
            let mut target = Target::new();
            target.receive(0, Operation::send(Position::Only, false), |_| {});
            target.answer(|question| (*question == Question::Select).then_some(Ok(())));
            target.0.enter(&mut target.1, ending);
            let flush = Question::Complete(Completion::flushed_receive(0));
            let asked: Vec<_> = target.1.0.into_iter().map(|(question, _)| question).collect();
            assert_eq!(asked, [Question::Select, Question::TakeReceive, flush]);
        }
    }
}
