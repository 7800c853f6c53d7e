//! The bulk that rfx devices send to each other's offload ports, which are not RoCE's port.

use rfx_wire::delivery::{self, OffloadSignal, PathFrame};

use super::frame::Roce;

const FILTERED: &str = "rfx devices moved bulk to an offload port, and the capture has none of it: \
    the counts are too low, and nothing that it lacks is told as lost; capture all UDP between \
    the hosts, not only port 4791";
const BYPASSED: &str = "the capture has bulk for an rfx offload port, but missed other frames of \
    those connections, as tcpdump on a host misses AF_XDP's: the counts are too low, and nothing \
    that it lacks is told as lost; use `rfx run --capture`";

/// Whether a UDP payload is for an offload port. The hello that names the port may have passed
/// before the capture began, so this goes by the shape of a path's frame.
pub fn starts_with_frame(payload: &[u8]) -> bool {
    let frame = payload.get(..delivery::OVERHEAD).and_then(|head| PathFrame::parse(head).ok());
    frame.is_some_and(|frame| {
        (delivery::is_frame(frame.opcode()) || frame.opcode() == OffloadSignal::Trial.opcode())
            && frame.in_default_partition()
            && frame.from() != 0
            && frame.to() != 0
    })
}

/// Finds out whether the capture has only one of the two ways that a path's frames take.
#[derive(Debug, Default)]
pub struct Offload {
    /// A sender has said that offloaded frames follow.
    announced: bool,
    /// Frames were seen on an offload port.
    on_port: bool,
    /// Offloaded frames stand under port 4791, as rfx itself records them.
    rewritten: bool,
    has_gaps: bool,
}

impl Offload {
    pub fn take(&mut self, roce: &Roce, is_own_record: bool) {
        let (signal, on_port) = (OffloadSignal::of(roce.opcode()), roce.way.offload_port.is_some());
        self.announced |= signal == Some(OffloadSignal::Switch);
        self.on_port |= on_port;
        self.rewritten |= is_own_record || signal == Some(OffloadSignal::Trial) && !on_port;
    }

    /// Whether a gap in a stream is to be put down to the way that the capture does not show.
    pub fn explains_gap(&mut self) -> bool {
        let explains = (self.announced || self.on_port) && !self.rewritten;
        self.has_gaps |= explains;
        explains
    }

    pub fn warning(&self) -> Option<&'static str> {
        match self.on_port {
            true => self.has_gaps.then_some(BYPASSED),
            false => (self.announced && !self.rewritten).then_some(FILTERED),
        }
    }
}
