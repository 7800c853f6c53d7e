//! Finding out, by an exchange of hellos, which extensions a connection may use.
//!
//! A hello counts only once it echoes our epoch, which proves that it is not from an earlier
//! connection. From then on, a later epoch means that the peer has reset, and an earlier one is
//! stale.

use std::time::Duration;

use rfx_wire::{Features, Hello, HelloKind, Psn, Qpn};

use crate::{CommitMode, Time};

/// The wait after the first ask. Each later one is twice as long: 4 to 6 s in all.
const FIRST_WAIT: Duration = Duration::from_millis(8);
const ASKS: u8 = 9;
/// In the order of their codes in a hello.
const MODES: [CommitMode; 3] = [CommitMode::Off, CommitMode::Polled, CommitMode::Explicit];

/// What a queue pair tells its peer about itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer {
    /// The queue pair's own number.
    pub qpn: Qpn,
    /// With none, it sends no hello, and refuses the peer's as a stock device does.
    pub features: Features,
    /// The longest Ethernet frame that the link takes.
    pub max_frame: u32,
    /// A random number. Each reset adds one.
    pub epoch: u32,
}

/// What both ends of a connection have offered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Agreement {
    /// The peer understands these packets. It may not know yet that we do.
    pub features: Features,
    pub our_epoch: u32,
    /// It changes if the peer resets and connects again.
    pub peer_epoch: u32,
    pub peer_max_frame: u32,
    /// The first of our requests that the peer expects in these epochs.
    pub peer_first_psn: Psn,
}

#[derive(Debug, Default)]
pub(crate) struct Negotiation {
    offer: Option<Offer>,
    agreement: Option<Agreement>,
    /// The peer's commit mode, as it last told.
    pub peer_mode: Option<CommitMode>,
    /// The peer's epoch, to be echoed.
    heard: u32,
    /// The request that we expected when we connected, or when that epoch last changed.
    first_psn: Psn,
    /// The queue pair that we last agreed with, which a reset does not forget.
    last_peer: Option<Qpn>,
    /// This is the first round since we connected to it again. It may not have reset.
    rejoining: bool,
    /// How many asks of this round have been sent, and when the wait for an answer ends.
    asks: u8,
    timer: Option<Time>,
    /// No new round starts before this.
    rest_until: Time,
    due: Option<Due>,
}

#[derive(Debug, Clone, Copy)]
enum Due {
    /// The next ask of a round.
    Ask,
    /// A reply, which is itself an ask while a round is on.
    Reply,
    Refusal(Hello),
}

impl Negotiation {
    pub fn new(offer: Offer) -> Self {
        Self { offer: Some(Offer { epoch: offer.epoch.max(1), ..offer }), ..Self::default() }
    }

    pub fn reset(&mut self) {
        let next = |offer: Offer| Self::new(Offer { epoch: offer.epoch.wrapping_add(1), ..offer });
        *self = Self { last_peer: self.last_peer, ..self.offer.map(next).unwrap_or_default() };
    }

    /// The queue pair has entered RTR.
    pub fn connect(&mut self, peer: Qpn, first_psn: Psn) {
        self.start();
        self.first_psn = first_psn;
        self.rejoining = self.last_peer == Some(peer) && self.is_asking();
    }

    /// Whether requests must wait to hear where the peer starts, or it could take them for old ones.
    #[inline]
    pub fn holds_requests(&self) -> bool {
        self.rejoining
    }

    #[inline]
    pub fn agreement(&self) -> Option<Agreement> {
        self.agreement
    }

    /// Our epoch and the peer's as last heard, which may come before the agreement.
    pub fn epochs(&self) -> Option<(u32, u32)> {
        self.offer.filter(|_| self.heard != 0).map(|offer| (offer.epoch, self.heard))
    }

    /// Whether the peer is known to understand `feature`.
    #[inline]
    pub fn has(&self, feature: Features) -> bool {
        self.agreement.is_some_and(|agreed| agreed.features.contains(feature))
    }

    /// The features whose packets we must accept.
    #[inline]
    pub fn offered(&self) -> Features {
        self.offer.map_or(Features::empty(), |offer| offer.features)
    }

    /// Whether a round of asks is on.
    #[inline]
    pub fn is_asking(&self) -> bool {
        self.timer.is_some() || matches!(self.due, Some(Due::Ask))
    }

    pub fn start(&mut self) {
        self.ask(self.rest_until);
    }

    /// Starts a round of asks, unless one is on or has only just started.
    pub fn ask(&mut self, now: Time) {
        if !self.offered().is_empty() && !self.is_asking() && self.rest_until <= now {
            (self.asks, self.due) = (0, Some(Due::Ask));
        }
    }

    /// Has a peer that has heard from us told again, because our commit mode has changed.
    pub fn announce(&mut self) {
        if self.heard != 0 {
            (self.asks, self.timer, self.due) = (0, None, Some(Due::Ask));
        }
    }

    /// Ends the round. The peer's asks are still answered.
    pub fn stop_asking(&mut self) {
        (self.timer, self.rejoining) = (None, false);
        self.due.take_if(|due| matches!(due, Due::Ask));
    }

    /// `expected` is the next request that the responder would take.
    pub fn receive(&mut self, now: Time, peer: Qpn, hello: Hello, expected: Psn) {
        let Some(offer) = self.offer else { return };
        if (hello.addressee(), hello.correspondent()) != (offer.qpn, peer) {
            return;
        }
        match hello.kind {
            HelloKind::Ask if offer.features.is_empty() => self.due = Some(Due::Refusal(hello)),
            _ if offer.features.is_empty() => {}
            // It may come from a kernel beside the peer, so a hello is still welcome after it.
            HelloKind::Refusal if hello.epoch == offer.epoch && !self.rejoining => {
                self.stop_asking()
            }
            HelloKind::Refusal => {}
            HelloKind::Ask | HelloKind::Answer => self.hear(now, offer, hello, expected),
        }
    }

    fn hear(&mut self, now: Time, offer: Offer, hello: Hello, expected: Psn) {
        let is_before = |epoch: u32| hello.epoch.wrapping_sub(epoch).cast_signed() < 0;
        if self.agreement.is_some_and(|agreed| is_before(agreed.peer_epoch)) {
            return;
        }
        if ![0, hello.epoch].contains(&self.heard) {
            self.first_psn = expected;
        }
        self.heard = hello.epoch;
        let fresh = hello.echo == offer.epoch;
        if fresh || self.agreement.is_some() {
            // A hello from before the peer heard of our reset has an outdated one.
            let known = self.agreement.filter(|agreed| agreed.peer_epoch == hello.epoch);
            let peer_first_psn = known.map_or(hello.first_psn, |agreed| agreed.peer_first_psn);
            self.last_peer = Some(hello.from);
            self.peer_mode = MODES.get(usize::from(hello.mode)).copied();
            self.agreement = Some(Agreement {
                features: offer.features & hello.features,
                our_epoch: offer.epoch,
                peer_epoch: hello.epoch,
                peer_max_frame: hello.max_frame,
                peer_first_psn,
            });
        }
        if fresh {
            self.stop_asking();
        } else if self.agreement.is_none() {
            self.ask(now);
        }
        if hello.kind == HelloKind::Ask {
            self.due.get_or_insert(Due::Reply);
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.due.is_some()
    }

    /// Writes the hello that is due.
    #[cold]
    pub fn transmit(
        &mut self,
        now: Time,
        peer: Qpn,
        mode: CommitMode,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let Offer { qpn, features, max_frame, epoch } = self.offer?;
        let mode = MODES.iter().take_while(|&&known| known != mode).count() as u8;
        let kind = match self.due.take()? {
            Due::Refusal(ask) => {
                return Some(Hello { kind: HelloKind::Refusal, ..ask }.emit(buffer));
            }
            Due::Reply if self.agreement.is_some() => HelloKind::Answer,
            Due::Reply => HelloKind::Ask,
            Due::Ask => {
                // Queue pairs that connected together must not all ask again together.
                let wait = FIRST_WAIT * (1 << self.asks);
                let jitter = wait * (epoch >> self.asks & 0xff) / 512;
                (self.timer, self.rest_until) = (Some(now + wait + jitter), now + FIRST_WAIT);
                self.asks += 1;
                HelloKind::Ask
            }
        };
        let (from, to, echo, first_psn) = (qpn, peer, self.heard, self.first_psn);
        let hello = Hello { kind, from, to, features, max_frame, epoch, echo, mode, first_psn };
        Some(hello.emit(buffer))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timer
    }

    pub fn on_timeout(&mut self, now: Time) {
        match self.timer.take_if(|at| *at <= now) {
            Some(_) if self.asks < ASKS => self.due = Some(Due::Ask),
            Some(_) => self.stop_asking(),
            None => {}
        }
    }
}
