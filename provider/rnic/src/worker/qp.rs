//! A queue pair's state: its transport, and what joins that to the device.

use std::collections::VecDeque;
use std::sync::Arc;

use rfx_transport::{Claims, Progress, QueuePair as Transport, Time};
use rfx_wire::{Psn, Qpn};

use super::chained::Chain;
use super::events::Events;
use super::local_peer::LocalPeer;
use super::stopped_peer::StoppedPeer;
use super::transfers::Transfers;
use super::transmit::Turns;
use super::xrc::ReceiveHome;
use super::{Attributes, Cq, Grh, QpType, Srq, XrcQueues};
use crate::memory::User;
use crate::network::{AddressVector, NextHop};
use crate::sys;

slotmap::new_key_type! {
    /// A queue pair's place in its worker. Unlike its number, it is not used again.
    pub(crate) struct QpKey;
}

/// Names a queue pair, and does not keep it alive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QpRef {
    pub worker: u8,
    pub(super) key: QpKey,
}

/// What a queue pair is created with.
pub(crate) struct QpSetup {
    pub transport: Transport,
    pub kind: QpType,
    pub domain: u64,
    pub context: u64,
    pub send_cq: Arc<Cq>,
    pub receive_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub xrc: Option<XrcQueues>,
}

pub(crate) struct QpState {
    pub transport: Transport,
    pub data: QpData,
}

pub(crate) struct QpData {
    pub id: QpRef,
    pub qpn: Qpn,
    pub kind: QpType,
    /// Whose memory it uses. An XRC target uses that of the queue which the last request named.
    pub(super) domain: u64,
    /// Where its receives lie. Those of a shared queue lie in that queue's domain.
    pub(super) receive_domain: u64,
    pub context: u64,

    /// All that was set since the last reset.
    pub attributes: Attributes,
    pub peer_qpn: Qpn,
    pub av: Option<AddressVector>,
    /// Keeps `av` up to date, if that leaves this host.
    pub next_hop: Option<Arc<NextHop>>,
    pub(super) local_peer: LocalPeer,
    pub stopped_peer: StoppedPeer,
    /// What `connect` starts at. It is new after each reset, or the peer could take new messages
    /// for duplicates of old ones, and acknowledge them unplaced.
    pub first_psn: Psn,
    /// The peer's retry counts as the program set them, while a handshake has lowered them.
    pub set_retries: Option<(Option<u8>, Option<u8>)>,
    /// The destination of each send of a UD queue pair that has not left yet.
    pub datagrams: VecDeque<AddressVector>,

    pub send_cq: Arc<Cq>,
    pub receive_cq: Arc<Cq>,
    /// Its own entries in those queues.
    pub(super) sends: Chain,
    pub(super) receives: Chain,
    pub(super) arrivals: Chain,

    /// Its shared queue, or the XRC queue that the last request named.
    pub srq: Option<Arc<Srq>>,
    /// The queues that the receiving end of an XRC connection serves.
    pub(super) xrc: Option<XrcQueues>,
    /// Where the receive that was last taken from an XRC queue completes.
    pub(super) receive_home: Option<ReceiveHome>,
    /// The network header of the datagram that is being received.
    pub(super) grh: Option<Grh>,
    pub transfers: Transfers,
    /// Where its undecided messages lie, unless it has a shared queue.
    pub(super) claims: Claims,
    /// It is among the waiters of its shared queue's claims.
    pub(super) awaits_claim: bool,

    pub events: Events,
    /// When the scheduler calls. It may be early, so that a deadline that recedes costs nothing.
    pub(super) timer: Time,
    pub turns: Turns,
    /// How much of its traffic is in the device's counters.
    pub(super) counted: [Progress; 2],
}

impl QpState {
    pub(super) fn new(id: QpRef, qpn: Qpn, setup: QpSetup) -> Self {
        let QpSetup { transport, kind, domain, context, send_cq, receive_cq, srq, xrc } = setup;
        let data = QpData {
            id,
            qpn,
            kind,
            domain,
            receive_domain: srq.as_ref().map_or(domain, |srq| srq.domain),
            context,
            attributes: Attributes::default(),
            peer_qpn: Qpn::default(),
            av: None,
            next_hop: None,
            local_peer: LocalPeer::default(),
            stopped_peer: StoppedPeer::default(),
            first_psn: Psn::new(sys::random()),
            set_retries: None,
            datagrams: VecDeque::new(),
            send_cq,
            receive_cq,
            sends: Chain::default(),
            receives: Chain::default(),
            arrivals: Chain::default(),
            srq,
            xrc,
            receive_home: None,
            grh: None,
            transfers: Transfers::default(),
            claims: Claims::default(),
            awaits_claim: false,
            events: Events::default(),
            timer: Time::NEVER,
            turns: Turns::default(),
            counted: Default::default(),
        };
        Self { transport, data }
    }
}

impl QpData {
    pub fn receive_into(&mut self, inbox: Arc<super::Inbox>) {
        self.receive_home = Some(ReceiveHome::Inbox(inbox));
    }

    pub(super) fn take_timer(&mut self) -> Option<Time> {
        Some(std::mem::replace(&mut self.timer, Time::NEVER)).filter(|&at| at != Time::NEVER)
    }

    /// Who it is to the table of keys.
    #[inline]
    pub fn user(&self) -> User {
        User { domain: self.domain, qpn: self.qpn }
    }

    /// Who it is when it fills a receive.
    #[inline]
    pub(super) fn receiver(&self) -> User {
        User { domain: self.receive_domain, qpn: self.qpn }
    }
}
