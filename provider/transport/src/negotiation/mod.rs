//! Finding out, by an exchange of hellos, which extensions a connection may use.
//!
//! A hello counts only once it echoes our epoch, which proves that it is not from an earlier
//! connection. From then on, a later epoch means that the peer has reset, and an earlier one is
//! stale.

mod pacer;
mod tags;

use std::time::Duration;

use rfx_wire::delivery::End;
use rfx_wire::{Features, Hello, HelloKind, Qpn};

pub(crate) use self::pacer::AskPacer;
pub(crate) use self::tags::{PeerStart, Tags};
use crate::seq::Seq;
use crate::{CommitMode, Time};

/// The wait after each ask of a round: 4 to 6 s in all. It grows fast at first, since a peer that
/// has not answered is mostly one that has yet to connect, or to get a core.
const WAITS_MS: [u64; 9] = [8, 32, 128, 256, 512, 512, 512, 1024, 1024];
const FIRST_WAIT: Duration = Duration::from_millis(WAITS_MS[0]);
const ASKS: u8 = WAITS_MS.len() as u8;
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
    /// See [`Hello::presence_port`].
    pub presence_port: u16,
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
    /// The peer's end of a path, if it offers one.
    pub peer_end: Option<End>,
}

#[derive(Debug, Default)]
pub(crate) struct Negotiation {
    offer: Option<Offer>,
    /// Our end of the path that this connection may share.
    pub end: Option<End>,
    agreement: Option<Agreement>,
    /// The peer's commit mode, as it last told.
    pub peer_mode: Option<CommitMode>,
    /// The peer's epoch, to be echoed.
    heard: u32,
    heard_features: Features,
    heard_takes_replies: bool,
    was_refused: bool,
    pub tags: Tags,
    /// The queue pair that we last agreed with, which a reset does not forget.
    last_peer: Option<Qpn>,
    /// This is the first round since we connected to it again. It may not have reset.
    rejoining: bool,
    /// How many asks of this round have been sent, and when the wait for an answer ends.
    asks: u8,
    timer: Option<Time>,
    /// The timer is the place that the pacer has given the next ask.
    is_paced: bool,
    /// No new round starts before this.
    rest_until: Time,
    due: Option<Due>,
}

#[derive(Debug, Clone, Copy)]
enum Due {
    /// The next ask of a round.
    Ask,
    /// A reply, which is itself an ask until the agreement is confirmed.
    Reply,
    Refusal(Hello),
}

impl Negotiation {
    pub fn new(offer: Offer) -> Self {
        let offer = Offer { epoch: offer.epoch.max(1), ..offer };
        Self { offer: Some(offer), tags: Tags::after(offer.epoch as u16), ..Self::default() }
    }

    pub fn reset(&mut self) {
        let next = |offer: Offer| Self::new(Offer { epoch: offer.epoch.wrapping_add(1), ..offer });
        let (last_peer, tags) = (self.last_peer, Tags::after(self.tags.ours));
        *self = Self { last_peer, tags, ..self.offer.map(next).unwrap_or_default() };
    }

    /// The queue pair has entered RTR.
    pub fn connect(&mut self, peer: Qpn, first: Seq) {
        self.start();
        self.tags.first = first;
        self.rejoining = self.last_peer == Some(peer) && self.is_asking();
    }

    pub fn qpn(&self) -> Qpn {
        self.offer.map(|offer| offer.qpn).unwrap_or_default()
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

    /// Whether the peer has offered `feature`, as we have. It accepts those packets even before
    /// it has heard from us.
    #[inline]
    pub fn peer_understands(&self, feature: Features) -> bool {
        self.heard != 0 && (self.heard_features & self.offered()).contains(feature)
    }

    #[inline]
    pub fn peer_takes_replies(&self) -> bool {
        self.heard_takes_replies && self.peer_understands(Features::REFLECTION)
    }

    /// Whether a peer that has said nothing so far may yet turn out to share `feature`.
    pub fn may_yet_hear(&self, feature: Features) -> bool {
        self.heard == 0 && !self.was_refused && self.offered().contains(feature)
    }

    #[inline]
    pub fn can_require_commit(&self) -> bool {
        self.tags.are_confirmed() && self.has(Features::REFLECTION)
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

    /// Whether a round is on that has only its last few asks left.
    pub fn is_running_out(&self) -> bool {
        self.is_asking() && ASKS - self.asks <= 3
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

    /// Returns whether the hello told anything about the peer. `expected` is the next request that
    /// the responder would take, and `sent` how many PSNs the requester has used.
    pub fn receive(
        &mut self,
        now: Time,
        peer: Qpn,
        hello: Hello,
        expected: Seq,
        sent: u32,
    ) -> bool {
        let Some(offer) = self.offer else { return false };
        if (hello.addressee(), hello.correspondent()) != (offer.qpn, peer) {
            return false;
        }
        let is_before = |epoch: u32| hello.epoch.wrapping_sub(epoch).cast_signed() < 0;
        match hello.kind {
            // It may come from a kernel beside the peer, so a hello is still welcome after it.
            HelloKind::Refusal if hello.epoch == offer.epoch && !self.rejoining => {
                self.was_refused = true;
                self.stop_asking();
            }
            HelloKind::Refusal => return false,
            // Without a tag, the peer's packets could not be told from another connection's.
            kind if offer.features.is_empty() || hello.tag == 0 => {
                self.was_refused = true;
                self.stop_asking();
                if kind == HelloKind::Ask {
                    self.due = Some(Due::Refusal(hello));
                }
            }
            _ if self.agreement.is_some_and(|agreed| is_before(agreed.peer_epoch)) => return false,
            HelloKind::Ask | HelloKind::Answer => {
                self.hear(offer, hello, expected, sent);
                self.carry_on(now, offer, hello);
            }
        }
        true
    }

    fn hear(&mut self, offer: Offer, hello: Hello, expected: Seq, sent: u32) {
        if ![0, hello.epoch].contains(&self.heard) {
            self.tags.on_new_epoch(&hello, expected, self.agreement.is_some());
        }
        (self.heard, self.heard_features) = (hello.epoch, hello.features);
        self.heard_takes_replies = hello.takes_replies;
        if hello.echo == offer.epoch {
            self.tags.on_fresh_hello(&hello, sent);
        } else if self.agreement.is_none() {
            return;
        }
        self.last_peer = Some(hello.from);
        self.peer_mode = MODES.get(usize::from(hello.mode)).copied();
        self.rejoining = false;
        self.agreement = Some(Agreement {
            features: offer.features & hello.features,
            our_epoch: offer.epoch,
            peer_epoch: hello.epoch,
            peer_max_frame: hello.max_frame,
            peer_end: hello.end,
        });
    }

    /// Decides which hello of ours is to follow.
    fn carry_on(&mut self, now: Time, offer: Offer, hello: Hello) {
        if !self.tags.are_confirmed() {
            self.ask(now);
        } else if hello.echo == offer.epoch {
            self.stop_asking();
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
        let Offer { qpn, features, max_frame, epoch, presence_port } = self.offer?;
        let mode = MODES.iter().take_while(|&&known| known != mode).count() as u8;
        let kind = match self.due.take()? {
            Due::Refusal(ask) => {
                return Some(Hello { kind: HelloKind::Refusal, ..ask }.emit(buffer));
            }
            Due::Reply if self.tags.are_confirmed() => HelloKind::Answer,
            Due::Reply => HelloKind::Ask,
            Due::Ask => {
                // Queue pairs that connected together must not all ask again together.
                let wait = Duration::from_millis(WAITS_MS[usize::from(self.asks)]);
                let jitter = wait * (epoch >> self.asks & 0xff) / 512;
                (self.timer, self.rest_until) = (Some(now + wait + jitter), now + FIRST_WAIT);
                (self.asks, self.is_paced) = (self.asks + 1, false);
                HelloKind::Ask
            }
        };
        let tags = &self.tags;
        let hello = Hello {
            kind,
            from: qpn,
            to: peer,
            features,
            max_frame,
            epoch,
            echo: self.heard,
            mode,
            has_tag: tags.has_tag,
            filters: tags.filters(),
            takes_replies: features.contains(Features::REFLECTION),
            tag: tags.ours,
            first_psn: tags.first.psn(),
            // Once the peer has reset, it has had nothing from us without a tag.
            sent_untagged: if tags.peer_has_reset { 0 } else { tags.sent_untagged },
            taken_untagged: tags.taken_untagged,
            end: self.end,
            presence_port,
        };
        Some(hello.emit(buffer))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timer
    }

    /// Has an overdue wait for an answer run out at `until` instead.
    pub fn postpone(&mut self, now: Time, until: Time) {
        self.timer = self.timer.map(|at| if at <= now { until } else { at });
    }

    /// Comes before [`Self::on_timeout`], and may put off the ask that is due.
    pub fn pace(&mut self, now: Time, pacer: &mut AskPacer) {
        if self.timer.is_some_and(|at| at <= now) && self.asks < ASKS && !self.is_paced {
            (self.timer, self.is_paced) = (Some(pacer.reserve(now)), true);
        }
    }

    pub fn on_timeout(&mut self, now: Time) {
        match self.timer.take_if(|at| *at <= now) {
            Some(_) if self.asks < ASKS => self.due = Some(Due::Ask),
            Some(_) => self.stop_asking(),
            None => {}
        }
    }
}
