//! Taking the packets out of the chunks of the peer's stream.

use std::hint::cold_path;

use rfx_wire::PacketView;
use rfx_wire::delivery::{Chunk, record};

use super::{Phase, Stream};
use crate::path::{Reassembly, Refusal};
use crate::{Counter, Event, Host, PathId, QueuePair, Time};

impl QueuePair {
    /// Returns false if the chunk lies beyond a gap, and there is no room to keep it.
    #[inline(always)]
    pub(crate) fn receive_chunk(
        &mut self,
        now: Time,
        host: &mut impl Host,
        path: PathId,
        chunk: &Chunk,
        shared: &mut Reassembly,
    ) -> bool {
        let is_ours = |stream: &&mut Stream| {
            stream.path == path
                && stream.phase != Phase::Outdated
                && chunk.tag == self.negotiation.tags.ours
        };
        let Some(stream) = self.stream.as_deref_mut().filter(is_ours) else {
            // Its sender may be the peer, and have missed a hello.
            cold_path();
            host.count(Counter::BadPkey);
            self.renegotiate(now);
            return true;
        };
        if stream.assembler.as_mut().is_some_and(|it| it.begin_direct(chunk.offset)) {
            let rest = self.receive_records(now, host, chunk.bytes);
            let assembler = self.stream.as_mut().and_then(|it| it.assembler.as_mut());
            if assembler.is_some_and(|it| it.end_direct(chunk.bytes.len(), rest, shared).is_err()) {
                self.on_framing_error(now, host);
            }
            return true;
        }
        cold_path();
        self.assemble(now, host, (chunk.offset, chunk.bytes), shared)
    }

    /// As [`Self::receive_chunk`], for bytes that have to be joined with others.
    #[inline(never)]
    fn assemble(
        &mut self,
        now: Time,
        host: &mut impl Host,
        bytes: (u32, &[u8]),
        shared: &mut Reassembly,
    ) -> bool {
        let Some(stream) = &mut self.stream else { return true };
        let assembler = stream.assembler.take().filter(|assembler| !assembler.was_interrupted());
        let Some(mut assembler) = assembler else { return true };
        // What it keeps is counted afresh below. After a panic, it keeps nothing.
        let mut kept = std::mem::take(&mut stream.kept);
        shared.kept -= kept;
        let result = assembler
            .take(bytes, (shared, &mut kept), |bytes| self.receive_records(now, host, bytes));
        if result == Err(Refusal::Framing) {
            self.on_framing_error(now, host);
        } else if let Some(stream) = &mut self.stream {
            (stream.assembler, stream.kept) = (Some(assembler), kept);
            shared.kept += kept;
        }
        result != Err(Refusal::Full)
    }

    /// Takes the whole records that `bytes` start with, and returns the rest.
    #[inline(always)]
    fn receive_records<'a>(
        &mut self,
        now: Time,
        host: &mut impl Host,
        mut bytes: &'a [u8],
    ) -> &'a [u8] {
        while let Some(record) = record::take(&mut bytes) {
            self.receive_record(now, host, record);
        }
        bytes
    }

    /// Inlined into the loop, it would have the addresses that its rare calls need worked out ahead.
    #[inline(never)]
    fn receive_record(&mut self, now: Time, host: &mut impl Host, record: &[u8]) {
        match PacketView::parse(record) {
            Ok(packet) => {
                host.carried(false, record);
                self.receive_packet(now, host, &packet);
            }
            // As on a link: the gap in the PSNs will have it sent again.
            Err(_) => {
                cold_path();
                host.count(Counter::Malformed);
            }
        }
    }

    #[cold]
    fn on_framing_error(&mut self, now: Time, host: &mut impl Host) {
        self.stream.iter_mut().for_each(|stream| stream.assembler = None);
        if !self.responder.is_closed() {
            host.count(Counter::Malformed);
            host.raise(Event::InvalidRequest);
            self.respond(now, host, |responder, _| responder.give_up());
        }
    }
}
