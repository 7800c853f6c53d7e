//! Carrying a connection's packets through the delivery layer, where both ends have it.

use rfx_wire::delivery::{self as wire, Header};
use rfx_wire::{Features, Packet};

use super::{Pending, QueuePair, State};
use crate::delivery::{Delivery, DeliveryState, Ends, Garbled, Supply};
use crate::limits::SEND_WINDOW;
use crate::{Counter, Event, Host, Time};

/// This many requests on their way make a stream, which gathers up to so many more.
const STREAM: usize = 64;
const GATHER: usize = 128;

#[derive(Debug)]
pub(super) struct Carrier {
    pub delivery: Delivery,
    /// Where in the stream the last request ends.
    requests_end: u64,
    /// The responder's last answer is to be repeated outside the stream.
    parting: bool,
}

/// Which packets leave outside the stream. If any do, it takes no others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Bare {
    Nothing,
    Answers,
    Responses,
    Everything,
}

impl QueuePair {
    /// `None` while packets travel bare.
    pub fn delivery(&self) -> Option<DeliveryState> {
        self.carrier.as_ref().map(|carrier| carrier.delivery.state())
    }

    /// How many frames may be waiting in the peer's ring, and how many it has room for, if it has
    /// said so since the last call. Another queue pair may have heard from it after that.
    #[inline]
    pub fn take_claim(&mut self) -> (u32, Option<u16>) {
        let Some(carrier) = &mut self.carrier else { return (0, None) };
        (carrier.delivery.claim(), carrier.delivery.take_credit())
    }

    /// Whether the requests that have not left had better wait a moment for more, to share frames
    /// and a system call. Behind so many others, they lose little by it.
    #[inline]
    pub fn would_gather(&self) -> bool {
        self.carrier.is_some()
            && !self.responder.owes_answer()
            && self
                .requester
                .small_backlog()
                .is_some_and(|(sent, unsent)| sent >= STREAM && unsent < GATHER)
    }

    /// Has all that the peer may lack sent once more, since nobody may be left to repeat it.
    ///
    /// In the stream, an answer would be stuck behind any frame that is lost.
    pub fn part(&mut self) {
        let Some(carrier) = &mut self.carrier else { return };
        carrier.delivery.hurry();
        if carrier.delivery.delivered() < carrier.delivery.written() {
            self.responder.repeat_answer();
        }
        carrier.parting = self.responder.owes_answer();
    }

    /// A request that has been flushed must not turn up later, when the program may have written
    /// something newer. So a failed queue pair gives up its stream, and answers in bare packets.
    #[inline]
    pub(super) fn abandon_stream_if_failed(&mut self) {
        let is_sending =
            |carrier: &Carrier| carrier.delivery.delivered() < carrier.delivery.written();
        if self.state == State::Error && self.carrier.as_deref().is_some_and(is_sending) {
            self.part();
            self.carrier.iter_mut().for_each(|carrier| carrier.delivery.abandon());
        }
    }

    #[inline]
    fn bare(&self, Carrier { delivery, parting, .. }: &Carrier) -> Bare {
        if delivery.is_stalled() {
            // A request that could not leave would never start the timer that ends its wait.
            if self.is_held_by_pacer() { Bare::Answers } else { Bare::Everything }
        } else if self.state == State::Error || *parting {
            Bare::Responses
        } else if !delivery.takes_packets() && self.responder.answer_is_next() {
            Bare::Answers
        } else {
            Bare::Nothing
        }
    }

    /// Whether the next packet is to go through the delivery layer.
    #[inline]
    pub(super) fn is_carried(&mut self, host: &impl Host) -> bool {
        if self.carrier.is_none()
            && let Some(agreed) = self.agreement()
            && agreed.features.contains(Features::DELIVERY)
            && host.wants_delivery()
        {
            self.carrier = Some(self.new_carrier(agreed.our_epoch, agreed.peer_epoch));
        }
        self.carrier.is_some()
    }

    #[cold]
    fn new_carrier(&self, our_epoch: u32, peer_epoch: u32) -> Box<Carrier> {
        let ends = Ends { our_epoch, peer_epoch, peer: self.params.dest_qp };
        let delivery = Delivery::new(ends, self.params.mtu);
        Box::new(Carrier { delivery, requests_end: 0, parting: false })
    }

    /// A peer that has reset knows nothing of the streams. The requester's timer recovers what was
    /// in them.
    pub(super) fn drop_outdated_carrier(&mut self) {
        // A frame can have started the streams before any agreement.
        let Some((_, heard)) = self.negotiation.epochs() else { return };
        if self.carrier.take_if(|carrier| carrier.delivery.ends.peer_epoch != heard).is_some() {
            self.requester.window = SEND_WINDOW;
        }
    }

    #[inline]
    pub(super) fn receive_frame(&mut self, now: Time, host: &mut impl Host, packet: &Packet) {
        let Ok(frame) = Header::parse(packet) else { return host.count(Counter::Garbled) };
        // The frame may have overtaken the hello that completes the agreement.
        let epochs = match &self.carrier {
            Some(carrier) => {
                Some((carrier.delivery.ends.our_epoch, carrier.delivery.ends.peer_epoch))
            }
            None => {
                self.negotiation.epochs().filter(|_| self.offered().contains(Features::DELIVERY))
            }
        };
        let Some((ours, theirs)) =
            epochs.filter(|&(ours, theirs)| frame.0.tag == wire::tag(theirs, ours))
        else {
            return self.renegotiate(now);
        };
        let mut carrier = self.carrier.take().unwrap_or_else(|| self.new_carrier(ours, theirs));

        let Carrier { delivery, requests_end, .. } = &mut *carrier;
        let before = delivery.delivered();
        let result = delivery.receive(now, host, packet.headers.bth, frame, |host, packet| {
            self.receive_packet(now, host, packet);
        });
        if before < delivery.delivered().min(*requests_end) {
            self.keep_requester_waiting(now, host);
        }
        self.carrier = Some(carrier);
        self.abandon_stream_if_failed();
        if let Err(Garbled) = result
            && !self.responder.is_closed()
        {
            host.count(Counter::Garbled);
            host.raise(Event::InvalidRequest);
            self.respond(now, host, |responder, _| responder.give_up());
        }
    }

    #[inline]
    pub(super) fn pending_frames(&self, carrier: &Carrier) -> Pending {
        let delivery = &carrier.delivery;
        if delivery.has_frames() {
            return Pending::Packets;
        }
        let has_room = || delivery.admits(self.responder.answer_is_next());
        match self.bare(carrier) {
            Bare::Nothing if delivery.takes_packets() && has_room() => self.pending_packets(),
            Bare::Nothing => Pending::Nothing,
            Bare::Answers if !self.responder.answer_is_next() => Pending::Nothing,
            Bare::Answers | Bare::Responses => self.responder.pending(),
            Bare::Everything => self.pending_packets(),
        }
    }

    #[inline]
    pub(super) fn transmit_frame(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let mut carrier = self.carrier.take()?;
        let bare = self.bare(&carrier);
        let Carrier { delivery, requests_end, parting } = &mut *carrier;
        self.requester.be_carried();
        let peers = self.agreement().map_or(0, |agreed| agreed.peer_max_frame as usize);
        let links = host.longest_packet(peers);
        let supply = Supply {
            packets: bare == Bare::Nothing && self.pending_packets() != Pending::Nothing,
            answer: bare == Bare::Nothing && self.responder.answer_is_next(),
        };
        let (sent, mut answered) = (self.requester.next(), false);
        let len = delivery.transmit(now, host, (buffer, links), supply, |host, any, buffer| {
            answered |= self.responder.owes_answer();
            match any {
                true => self.transmit_packet(now, host, buffer),
                false => self.transmit_answer(now, host, buffer),
            }
        });
        if answered {
            delivery.expedite();
        }
        if self.requester.next() != sent {
            *requests_end = delivery.written();
        }
        let len = len.or_else(|| match bare {
            Bare::Nothing => None,
            Bare::Answers => self.transmit_answer(now, host, buffer),
            Bare::Responses => self.transmit_response(now, host, buffer),
            Bare::Everything => self.transmit_packet(now, host, buffer),
        });
        *parting &= self.responder.owes_answer();
        self.carrier = Some(carrier);
        self.abandon_stream_if_failed();
        len
    }

    /// Comes before the requester's own timeout.
    pub(super) fn on_carrier_timeout(&mut self, now: Time, host: &mut impl Host) {
        let Some(Carrier { delivery, requests_end, .. }) = self.carrier.as_deref_mut() else {
            return;
        };
        delivery.on_timeout(now, host);
        if delivery.is_idle() {
            self.responder.forget_history();
        }
        if self.requester.deadline().is_none_or(|at| at > now) {
            return;
        }
        if delivery.has_unconfirmed_frames() {
            delivery.probe();
        } else if delivery.delivered() < *requests_end
            || self.requester.can_transmit(&self.params, &self.negotiation)
                && !self.awaits_digests()
        {
            // The peer has all that we have sent, so the delay is ours.
            self.keep_requester_waiting(now, host);
        }
    }

    fn keep_requester_waiting(&mut self, now: Time, host: &mut impl Host) {
        self.request(now, host, |requester, cx| {
            requester.postpone(cx);
            Ok(())
        });
    }
}
