//! What the ends of a path tell each other of their offload sockets.

use rfx_transport::{Path, Time};
use rfx_wire::delivery::{OVERHEAD, OffloadSignal, PathFrame};
use rfx_wire::{Envelope, FrameView};

use super::env::PathEnv;
use crate::counters::Stat;
use crate::network::AddressVector;
use crate::worker::Worker;

impl PathEnv<'_, false> {
    /// Sends a trial, unless a UDP socket could not send the path's frames. Returns how many.
    #[cold]
    pub fn try_offload(&mut self, path: &Path, av: &AddressVector) -> usize {
        let Envelope { ip, vlan, .. } = &av.envelope;
        // The kernel would choose the tag's priority itself.
        let can_send = !ip.is_roce_v1()
            && (vlan.is_none() || av.priority() == 0)
            && self.nic.port().ethernet.addresses.contains(&ip.source());
        if can_send && path.peer_offload_port() != 0 {
            self.signal(path, av, OffloadSignal::Trial)
        } else {
            0
        }
    }

    /// Returns how many frames it has queued. One that finds the link full is lost.
    pub fn signal(&mut self, path: &Path, av: &AddressVector, signal: OffloadSignal) -> usize {
        let links = self.nic.links();
        let (link, source_port) = match links.offload.as_ref() {
            Some(offload) if signal == OffloadSignal::Trial => (offload, path.peer_offload_port()),
            _ => (&links.wire, av.envelope.source_port),
        };
        let (envelope, queue) =
            (Envelope { source_port, ..av.envelope }, link.link.tx(self.worker.index));
        let sent =
            queue.transmit(path.peer().get(), Envelope::MAX_OVERHEAD + OVERHEAD, 1, &mut |frame| {
                let len = path.emit_signal(signal, &mut frame[envelope.packet_offset()..]);
                Some(envelope.seal(frame, len))
            });
        self.worker.counts.add(link.sent, sent);
        sent
    }
}

impl Worker {
    /// Takes a signal, or says why it is dropped. The caller flushes any answer.
    #[cold]
    pub fn receive_signal(
        &mut self,
        now: Time,
        signal: OffloadSignal,
        (frame, header): (&FrameView, &PathFrame),
    ) -> Result<(), Stat> {
        let id = self.find_path(header).ok_or(Stat::UnknownQp)?;
        let taken = self.serve_path(id, now, |path, route, _, env| {
            if !frame.answers(&route.av.envelope.ip) {
                return Err(Stat::ForeignSource);
            }
            let offload = env.nic.links().offload.as_ref().ok_or(Stat::Malformed)?;
            match signal {
                OffloadSignal::Trial => _ = env.signal(path, &route.av, OffloadSignal::Open),
                OffloadSignal::Open if path.peer_offload_port() != 0 => route.offload.on_open(),
                OffloadSignal::Open => return Err(Stat::Malformed),
                OffloadSignal::Switch => offload.link.control().expect_frames(),
            }
            Ok(())
        });
        taken.unwrap_or(Err(Stat::UnknownQp))
    }
}
