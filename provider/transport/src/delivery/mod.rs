//! Delivery: between rfx devices, a connection's packets travel as a reliable byte stream.
//!
//! The stream is cut into frames without regard to the packets in it, so small packets share a
//! frame and large ones fill theirs. Only lost frames are sent again. The requester and the
//! responder above see the packets in order, as on a link that loses none, and keep every rule of
//! their own. That a frame has arrived says nothing about the messages in it, so a hold is neither
//! congestion nor part of a round trip.

mod flight;
mod inbox;
mod outbox;
mod receive;
mod rtt;
mod send;
mod size;
mod window;

use std::time::Duration;

use rfx_wire::{Mtu, Psn, Qpn};

use self::flight::Flight;
pub(crate) use self::inbox::Garbled;
use self::inbox::Inbox;
use self::outbox::Outbox;
use self::rtt::Rtt;
use self::size::Size;
use self::window::Window;
use crate::seq::Seq;
use crate::time::sooner;
use crate::{Host, Time};

/// The most frames of a stream that are unacknowledged, or kept from beyond a gap.
const MAX_SEGMENTS: usize = 2048;

/// How long a report waits for a frame to ride on, unless the peer has asked for it.
const STATUS_DELAY: Duration = Duration::from_micros(500);
/// After this many probes, the frames in flight are unlikely to be waiting in the peer's ring.
const PROBES_OF_A_LIVE_PEER: u8 = 5;
/// After this long with nothing to do, buffers are freed and the window starts over.
const IDLE: Duration = Duration::from_millis(250);

/// What the requester and the responder have to send.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Supply {
    pub packets: bool,
    /// Among them is an ACK or a NAK, which no window holds back.
    pub answer: bool,
}

/// A connection's delivery layer at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeliveryState {
    /// Frames that have left, and are not known to have arrived or to be lost.
    pub in_flight: u32,
    /// How many the network is trusted with.
    pub window: u32,
    /// How many the peer allows all of this device's connections together, once it has said so.
    pub credit: Option<u16>,
    /// Zero until it has been measured.
    pub round_trip: Duration,
    /// The longest packet that a frame may be, from its BTH on.
    pub frame_len: usize,
    /// The bytes of the outgoing stream that have arrived.
    pub delivered: u64,
    /// Grows by one with each frame that leaves.
    pub frames: u64,
}

/// The ends of a connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ends {
    pub our_epoch: u32,
    pub peer_epoch: u32,
    pub peer: Qpn,
}

#[derive(Debug)]
pub(crate) struct Delivery {
    pub ends: Ends,
    /// The pacer lets only answers out.
    pub paused: bool,

    outbox: Outbox,
    flight: Flight,
    window: Window,
    rtt: Rtt,
    size: Size,
    credit: Option<u16>,
    /// It has changed, or come with a report of frames, since the device was last told.
    credit_is_news: bool,
    /// The number of the last frame that we sent.
    number: Seq,
    /// The stream is sent up to here whatever the window, since it holds an answer.
    urgent: u64,
    /// Data frames since the last that asked for a report.
    unasked: u32,
    /// Probes since anything last arrived.
    probes: u8,
    probe_due: bool,
    probe_at: Option<Time>,
    loss_at: Option<Time>,
    wary_until: Time,

    inbox: Inbox,
    /// The newest frame of the peer's, and when it came.
    heard: Seq,
    heard_at: Time,
    /// The length of a padded packet that is yet to be reported.
    padded: u32,
    status_due: bool,
    status_at: Option<Time>,

    idle_at: Option<Time>,
}

impl Delivery {
    pub fn new(ends: Ends, mtu: Mtu) -> Self {
        let none = Seq::start(Psn::default());
        Self {
            ends,
            paused: false,
            outbox: Outbox::new(mtu),
            flight: Flight::new(none),
            window: Window::default(),
            rtt: Rtt::default(),
            size: Size::new(mtu),
            credit: None,
            credit_is_news: false,
            number: none,
            urgent: 0,
            unasked: 0,
            probes: 0,
            probe_due: false,
            probe_at: None,
            loss_at: None,
            wary_until: Time(0),
            inbox: Inbox::default(),
            heard: none,
            heard_at: Time(0),
            padded: 0,
            status_due: false,
            status_at: None,
            idle_at: None,
        }
    }

    pub fn state(&self) -> DeliveryState {
        DeliveryState {
            in_flight: self.flight.flying(),
            window: self.window.frames(),
            credit: self.credit,
            round_trip: self.rtt.smoothed(),
            frame_len: self.size.limit(usize::MAX),
            delivered: self.delivered(),
            frames: self.number.get(),
        }
    }

    /// The frames that may be taking up room in the peer's ring.
    #[inline]
    pub fn claim(&self) -> u32 {
        if self.probes < PROBES_OF_A_LIVE_PEER { self.flight.flying() } else { 0 }
    }

    /// The room that the peer has offered, once for each report.
    #[inline]
    pub fn take_credit(&mut self) -> Option<u16> {
        self.credit.filter(|_| std::mem::take(&mut self.credit_is_news))
    }

    /// How much of the outgoing stream has arrived, and how long it is.
    #[inline]
    pub fn delivered(&self) -> u64 {
        self.flight.start()
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.outbox.end()
    }

    /// Whether an answer has been taken in and has not left yet.
    #[inline]
    pub fn owes_answer(&self) -> bool {
        self.flight.end() < self.urgent
    }

    /// The stream ends in an answer.
    #[inline]
    pub fn expedite(&mut self) {
        self.urgent = self.outbox.end();
    }

    pub fn has_unconfirmed_frames(&self) -> bool {
        self.flight.len() > 0
    }

    /// Whether a frame can go without taking in a packet.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.status_due
            || self.probe_due
            || (self.flight.has_lost() && self.flight.flying() < self.allowance())
            || (self.unsent() > 0 && self.admits(self.owes_answer()))
    }

    /// Whether there is room for another frame, which may be one that holds an answer.
    #[inline]
    pub fn admits(&self, answer: bool) -> bool {
        self.flight.len() < MAX_SEGMENTS && (answer || self.flight.flying() < self.allowance())
    }

    #[inline]
    pub fn takes_packets(&self) -> bool {
        self.outbox.has_room() && self.admits(true)
    }

    #[inline]
    fn allowance(&self) -> u32 {
        let credit = self.credit.map_or(window::INITIAL, u32::from);
        if self.paused { 0 } else { self.window.frames().min(credit) }
    }

    #[inline]
    fn unsent(&self) -> usize {
        (self.outbox.end() - self.flight.end()) as usize
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        sooner(sooner(self.probe_at, self.loss_at), sooner(self.status_at, self.idle_at))
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host) {
        let passed = |timer: &mut Option<Time>| timer.take_if(|at| *at <= now).is_some();
        self.status_due |= passed(&mut self.status_at);
        if passed(&mut self.loss_at) {
            self.find_losses(now, host);
        }
        if passed(&mut self.probe_at) {
            self.probe();
        }
        if passed(&mut self.idle_at) {
            self.inbox.trim();
            if self.delivered() == self.written() {
                self.outbox.trim();
                self.flight.trim();
                self.window.on_idle();
            }
        }
    }

    /// Whether no data has gone either way for a while.
    pub fn is_idle(&self) -> bool {
        self.idle_at.is_none()
    }

    /// Asks the peer what it has, if it lacks anything.
    pub fn probe(&mut self) {
        if self.flight.len() > 0 {
            (self.probe_due, self.probes) = (true, self.probes.saturating_add(1));
        }
    }

    /// Sends nothing more of the outgoing stream, which must take no more packets.
    pub fn abandon(&mut self) {
        self.flight.abandon(self.written());
        self.outbox.release(self.written());
        self.outbox.trim();
        (self.probe_at, self.loss_at, self.probe_due) = (None, None, false);
    }

    /// Sends the report that is waiting, since there may be no later chance.
    pub fn hurry(&mut self) {
        self.status_due |= self.status_at.take().is_some();
    }
}
