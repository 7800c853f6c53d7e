//! Frames on their way out. A run of equally long ones for one host goes as one segmented datagram.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rfx_wire::{Envelope, Restamper, UDP_PORT};
use smallvec::SmallVec;

use super::messages::{self, BATCH, Outgoing, Route};
use super::socket::RoceSocket;
use crate::queue::{Frame, Outlet};

/// The kernel's limits for one segmented datagram.
const MAX_SEGMENTS: usize = 64;
const MAX_BYTES: usize = u16::MAX as usize - Envelope::MAX_OVERHEAD;

pub struct Sender {
    socket: Arc<RoceSocket>,
    /// The kernel has refused to segment, as it does for some interfaces and for IPsec.
    lacks_offload: AtomicBool,
}

/// Frames that go in one message.
struct Run {
    envelope: Envelope,
    frames: Range<usize>,
}

impl Outlet for Sender {
    fn send(&self, frames: &mut [Frame]) -> io::Result<usize> {
        let may_segment = !self.lacks_offload.load(Relaxed);
        let outcome = self.send_runs(frames, may_segment);
        let code = outcome.as_ref().err().and_then(io::Error::raw_os_error);
        if !(may_segment && matches!(code, Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP))) {
            return outcome;
        }
        // Those errors have other causes too, so offload is to blame only if the frame goes alone.
        self.send_runs(frames, false).inspect(|_| self.lacks_offload.store(true, Relaxed))
    }
}

impl Sender {
    pub fn new(socket: Arc<RoceSocket>) -> Self {
        Self { socket, lacks_offload: false.into() }
    }

    fn send_runs(&self, frames: &mut [Frame], may_segment: bool) -> io::Result<usize> {
        let (mut runs, mut end) = (SmallVec::<[Run; BATCH]>::new(), 0);
        while runs.len() < BATCH
            && let Some(run) = self.run_at(frames, end, may_segment)
        {
            restamp(&run.envelope, &mut frames[run.frames.clone()]);
            end = run.frames.end;
            runs.push(run);
        }
        if runs.is_empty() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let payloads = runs.iter().flat_map(|run| {
            let start = run.envelope.packet_offset();
            frames[run.frames.clone()].iter().map(move |it| IoSlice::new(&it.bytes()[start..]))
        });
        let payloads: SmallVec<[IoSlice; 2 * MAX_SEGMENTS]> = payloads.collect();
        let message = |run: &Run| Outgoing {
            route: route(&run.envelope),
            parts: &payloads[run.frames.clone()],
        };
        let messages: SmallVec<[Outgoing; BATCH]> = runs.iter().map(message).collect();
        let sent = messages::send(self.socket.as_fd(), self.socket.interface, &messages)?;
        Ok(runs[..sent].last().map_or(0, |run| run.frames.end))
    }

    /// Returns `None` if there is no frame at `start`, or it is not RoCEv2.
    fn run_at(&self, frames: &[Frame], start: usize, may_segment: bool) -> Option<Run> {
        let first = frames.get(start)?.bytes();
        let envelope = Envelope::of(first).filter(|envelope| !envelope.ip.is_roce_v1())?;
        let mut end = start + 1;
        if may_segment
            && end < frames.len()
            && self.socket.segmenters.contains(envelope.ip.destination())
        {
            let most = MAX_SEGMENTS.min(MAX_BYTES / (first.len() - envelope.packet_offset()));
            let goes_along = |frame: &[u8]| {
                let same_way = |other: Envelope| {
                    route(&other) == route(&envelope)
                        && other.packet_offset() == envelope.packet_offset()
                };
                frame.len() <= first.len() && Envelope::of(frame).is_some_and(same_way)
            };
            // A shorter frame can only be the last.
            while end - start < most
                && frames[end - 1].bytes().len() == first.len()
                && frames.get(end).is_some_and(|frame| goes_along(frame.bytes()))
            {
                end += 1;
            }
        }
        Some(Run { envelope, frames: start..end })
    }
}

/// The kernel numbers the segments of a datagram from 0, and sends them from the socket's port.
fn restamp(envelope: &Envelope, run: &mut [Frame]) {
    let mut id = 0;
    for alike in run.chunk_by_mut(|a, b| a.bytes().len() == b.bytes().len()) {
        let restamper = Restamper::new(envelope, alike[0].bytes().len());
        for frame in alike {
            restamper.restamp(frame.bytes_mut(), id, UDP_PORT);
            id += 1;
        }
    }
}

fn route(&Envelope { ip, traffic_class, hop_limit, .. }: &Envelope) -> Route {
    Route {
        local: ip.source(),
        remote: (ip.destination(), UDP_PORT).into(),
        traffic_class,
        hop_limit,
    }
}
