//! UC WRITEs to a tracked range, of which every packet that can be located is kept.
//!
//! Plain UC drops all that follows a gap. But the PSNs of a WRITE are consecutive, so its first
//! packet tells where each of the others belongs.

use rfx_wire::{PacketView, Psn, Reth};

use crate::host::Context;
use crate::limits::MAX_MESSAGE;
use crate::seq::Seq;
use crate::{Access, Host, Remote};

/// The first packet of the newest message, if that is a WRITE to a tracked range.
#[derive(Debug, Default)]
pub(super) struct Tracked(Option<(Psn, Reth)>);

impl Tracked {
    /// Where the packet's payload belongs, if that is in a tracked range.
    #[inline]
    pub fn locate(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> Option<Remote> {
        let bth = packet.bth();
        let operation = bth.opcode.operation()?;
        if operation.position().is_first() {
            let write = packet.reth().filter(|&reth| operation.is_write() && admits(cx, reth));
            self.0 = write.map(|reth| (bth.psn, reth));
        }
        let (first, reth) = self.0?;
        let first = Seq::start(first);
        let seq = first.nearest(bth.psn);
        if seq < first {
            return None;
        }
        let mtu = u64::from(cx.params.mtu.bytes());
        let offset = (seq - first) * mtu;
        if offset >= reth.len.into() {
            // Forgotten now, it cannot claim these PSNs when they come round again.
            self.0 = None;
            return None;
        }
        let left = u64::from(reth.len) - offset;
        let fits = operation.is_write()
            && operation.position().is_last() == (left <= mtu)
            && packet.payload.len() as u64 == left.min(mtu);
        fits.then(|| Remote { addr: reth.addr.wrapping_add(offset), key: reth.rkey })
    }
}

#[inline]
fn admits(cx: &mut Context<impl Host>, reth: Reth) -> bool {
    cx.host.tracks(reth.rkey)
        && cx.params.access.contains(Access::REMOTE_WRITE)
        && (1..=MAX_MESSAGE).contains(&reth.len)
        && cx.host.check(reth.rkey, reth.addr, reth.len, Access::REMOTE_WRITE).is_ok()
}
