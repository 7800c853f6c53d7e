//! The sender's half: the chunks that are still wanted, as one WRITE ONLY a packet.

use rfx_wire::{Headers, Operation, Reth};

use crate::host::Context;
use crate::seq::Seq;
use crate::{Access, Fault, Host, Remote, Sge};

/// Some chunks of a buffer. To the send queue they are one message, laid end to end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selection {
    source: Sge,
    chunk_size: u32,
    /// Where in `source` each chunk starts, in ascending order.
    starts: Vec<u32>,
}

impl Selection {
    /// The chunks of `source` that the bitmap `arrived` lacks. An empty one lacks all.
    pub fn new(source: Sge, chunk_size: u32, arrived: &[u8]) -> Result<Self, &'static str> {
        let chunks = super::count(source.len, chunk_size)?;
        if !arrived.is_empty() && arrived.len() != chunks.div_ceil(8) as usize {
            return Err("the bitmap's length does not suit the number of chunks");
        }
        let lacks =
            |i: &u32| arrived.get(*i as usize / 8).is_none_or(|byte| byte >> (i % 8) & 1 == 0);
        let starts = (0..chunks).filter(lacks).map(|i| i * chunk_size).collect();
        Ok(Self { source, chunk_size, starts })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.starts
            .iter()
            .map(|start| u64::from(self.chunk_size.min(self.source.len - start)))
            .sum()
    }

    /// Writes packet `seq`, which carries the `len` bytes at `offset` of the message.
    #[cold]
    pub(crate) fn emit(
        &self,
        cx: &mut Context<impl Host>,
        to: Remote,
        seq: Seq,
        (offset, len): (u32, u32),
        buffer: &mut [u8],
    ) -> Result<usize, Fault> {
        let Sge { addr, key, .. } = self.source;
        if offset == 0 {
            cx.host.check(key, addr, self.source.len, Access::empty())?;
        }
        // With no chunk wanted, the message is one empty packet.
        let start = self.starts.get((offset / self.chunk_size) as usize).unwrap_or(&0);
        let at = u64::from(start + offset % self.chunk_size);
        let headers = Headers {
            bth: cx.request_bth(Operation::WriteOnly, seq),
            reth: Some(Reth { addr: to.addr.wrapping_add(at), rkey: to.key, len }),
            ..Headers::default()
        };
        let (packet_len, payload) = headers.emit(len as usize, buffer);
        if len > 0 {
            cx.host.read(key, addr.wrapping_add(at), payload, Access::empty())?;
        }
        Ok(packet_len)
    }
}
