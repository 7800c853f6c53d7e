//! A queue pair's place on a [path](crate::path).
//!
//! It joins a path, and takes in the peer's stream, once the ends have agreed. It sends a stream of
//! its own once the agreement is confirmed, since the peer has joined by then. From there on the
//! path recovers what is lost, in place of go-back-N.

mod receive;
mod send;

use rfx_wire::delivery::End;
use rfx_wire::{Features, Qpn};

use super::transit::Transit;
use super::{QueuePair, State};
use crate::PathId;
use crate::limits::stream_window;
use crate::path::{Assembler, Demand, Ends, Member};
use crate::requester::Recovery;

/// A queue pair with this many requests on their way gathers up to so many more.
const BUSY: usize = 64;
const GATHER: usize = 128;

/// The end of a stream whose last bytes the path has passed over. It counts those as delivered, but
/// an answer among them has to be repeated.
const UNDELIVERED: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The peer may not have joined the path yet.
    Unconfirmed,
    Sending,
    /// It sends no more of its stream, but still takes the peer's.
    Abandoned,
    /// Either end has reset, so both streams are over.
    Outdated,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub path: PathId,
    pub member: Member,
    pub queued: Demand,
    /// Its part of what the path keeps from beyond gaps.
    pub kept: usize,
    phase: Phase,
    /// The offset of the next byte of our stream.
    offset: u32,
    /// Where our last packet ends in the path's send buffer, or [`UNDELIVERED`].
    end: u64,
    pub(super) transit: Transit,
    /// `None` once the peer's stream is broken, by bad framing or by a panic.
    assembler: Option<Assembler>,
    /// The last answer is to be repeated outside the stream, unless it has arrived.
    wants_to_part: bool,
}

impl QueuePair {
    /// Has it offer a path with this end. Without one, packets travel bare.
    ///
    /// From RTR on the end is fixed. Another then means that its packets are to go another way than
    /// the path's, so it sends them bare.
    pub fn set_path_end(&mut self, end: Option<End>) {
        if !self.connected {
            self.negotiation.end = end;
        } else if self.negotiation.end != end {
            self.abandon_stream();
            self.requester.start_over();
        }
    }

    #[inline]
    pub fn path(&self) -> Option<PathId> {
        self.stream.as_ref().map(|stream| stream.path)
    }

    /// Whether its packets go through its path.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Whether [`Self::transmit`] is the way for what is [`Self::pending`] next.
    #[inline]
    pub fn sends_bare(&self) -> bool {
        !self.streaming || self.parting || self.negotiation.is_due()
    }

    /// Whether the requests that have not left had better wait a moment for more, to share frames
    /// and a system call. Behind so many others, they lose little by it.
    #[inline]
    pub fn would_gather(&self) -> bool {
        self.requester.outstanding() > BUSY
            && self.streaming
            && !self.responder.owes_answer()
            && self
                .requester
                .small_backlog()
                .is_some_and(|(sent, unsent)| sent >= BUSY && unsent < GATHER)
    }

    /// Has an answer that the peer may lack sent once more, since nobody may be left to repeat it.
    ///
    /// It goes bare: in the stream, it would be stuck behind any frame that is lost.
    pub fn part(&mut self) {
        if let Some(stream) = &mut self.stream {
            (stream.wants_to_part, self.path_news) = (true, true);
        }
    }

    /// Gives up our stream, so that nothing in it is sent again, and falls back to go-back-N.
    ///
    /// A request that has been flushed must not turn up later, when the program may have written
    /// something newer. So a queue pair does this when it fails.
    pub(super) fn abandon_stream(&mut self) {
        if self
            .stream
            .as_ref()
            .is_some_and(|it| matches!(it.phase, Phase::Unconfirmed | Phase::Sending))
        {
            self.part();
            self.set_phase(Phase::Abandoned);
        }
    }

    /// An end that has reset knows nothing of the streams. The requester recovers what was in them.
    pub(super) fn end_streams(&mut self) {
        self.set_phase(Phase::Outdated);
        self.path_news = true;
    }

    fn set_phase(&mut self, phase: Phase) {
        let Some(stream) = &mut self.stream else { return };
        stream.phase = phase;
        if std::mem::replace(&mut self.streaming, phase == Phase::Sending) != self.streaming {
            self.parting = false;
            self.choose_recovery();
        }
    }

    pub(super) fn choose_recovery(&mut self) {
        self.requester.set_recovery(if self.streaming {
            Recovery::Stream
        } else {
            Recovery::GoBackN
        });
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.negotiation.qpn()
    }

    #[inline]
    pub(crate) fn stream_mut(&mut self) -> Option<&mut Stream> {
        self.stream.as_deref_mut()
    }

    /// Whether [`Paths::update`](crate::Paths::update) has anything to do for it.
    #[inline]
    pub fn has_path_news(&self) -> bool {
        self.path_news
    }

    /// Takes note that the news is being followed, and says whether it has to leave its path.
    pub(crate) fn take_path_news(&mut self) -> bool {
        self.path_news = false;
        self.stream.as_ref().is_some_and(|stream| stream.phase == Phase::Outdated)
    }

    /// The ends of the path that the connection belongs on.
    pub(crate) fn wanted_ends(&self) -> Option<Ends> {
        let agreed = self.agreement().filter(|it| it.features.contains(Features::DELIVERY))?;
        let (ours, peers) = self.negotiation.end.zip(agreed.peer_end)?;
        Some(Ends { ours, peers, peer_max_frame: agreed.peer_max_frame })
    }

    pub(crate) fn join(&mut self, path: PathId, member: Member) {
        self.stream = Some(Box::new(Stream {
            path,
            member,
            queued: Demand::default(),
            kept: 0,
            phase: if self.state == State::Error { Phase::Abandoned } else { Phase::Unconfirmed },
            offset: 0,
            end: 0,
            transit: Transit::default(),
            assembler: Some(Assembler::default()),
            wants_to_part: false,
        }));
        self.responder.expect_stream(Some(stream_window(usize::MAX, self.params.mtu) as usize));
    }

    pub(crate) fn leave(&mut self) -> Option<Box<Stream>> {
        self.set_phase(Phase::Outdated);
        self.responder.expect_stream(None);
        self.stream.take()
    }

    /// Starts our stream once it may, and settles a wish to part, given how much of the path's send
    /// buffer has been `delivered`. Returns whether there was such a wish.
    pub(crate) fn follow_path(&mut self, delivered: u64) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        let wants_to_part = std::mem::take(&mut stream.wants_to_part);
        if wants_to_part && delivered < stream.end {
            self.responder.repeat_answer();
        }
        if stream.phase == Phase::Unconfirmed && self.negotiation.tags.are_confirmed() {
            self.set_phase(Phase::Sending);
        }
        self.parting |= wants_to_part && self.streaming && self.responder.owes_answer();
        wants_to_part
    }
}
