//! The end-to-end digest: XXH3 of each packet's bytes where they start, and where they end up.
//!
//! Every packet carries its own, so resending and resumed READs need no state.

use rfx_wire::{Bth, Extension, Features, Headers, Mtu, PacketView};
use twox_hash::XxHash3_64;

use crate::negotiation::Negotiation;
use crate::{Counter, Event, Fault, Host};

/// Whether a queue pair protects its messages with digests.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DigestMode {
    /// It sends none. Those that the peer sends are still checked.
    #[default]
    Off,
    /// Its requests carry digests if the peer can check them, and wait until that is known. What
    /// it receives without a digest is read back and compared with the packet.
    On,
    /// As `On`, but a request without a digest fails, in either direction.
    Required,
}

/// What protects a queue pair's requests now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DigestState {
    /// Nothing but the ICRC: the mode is off.
    Off,
    /// The peer has not answered yet. Requests wait.
    Pending,
    /// The peer checks no digests, so all that is left is to read back what is received.
    ReadBack,
    /// Each carries a digest, and the peer checks it.
    EndToEnd,
}

impl DigestMode {
    #[inline]
    pub(crate) fn state(self, negotiation: &Negotiation) -> DigestState {
        if self == Self::Off {
            return DigestState::Off;
        }
        match negotiation.agreement() {
            Some(agreed) if agreed.features.contains(Features::DIGEST) => DigestState::EndToEnd,
            None if negotiation.is_asking() => DigestState::Pending,
            _ => DigestState::ReadBack,
        }
    }

    /// Whether the bytes of `packet` are to be checked where they are placed.
    #[inline(always)]
    pub(crate) fn checks(self, packet: &PacketView) -> bool {
        packet.has(Extension::Digest) || self != Self::Off
    }

    /// Checks a packet before anything is done on its word.
    #[inline(never)]
    pub(crate) fn admit(self, host: &mut impl Host, packet: &PacketView) -> Result<(), Event> {
        match packet.digest() {
            Some(_) => Sum::of(packet.payload).verify(host, packet),
            None if self == Self::Required => Err(Event::DigestMissing),
            None => Ok(()),
        }
    }
}

/// Room for one payload, apart from any frame.
pub(crate) type Scratch = [u8; Mtu::B4096.bytes() as usize];

/// The digest of a payload alone.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sum(u64);

impl Sum {
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self(XxHash3_64::oneshot(bytes))
    }

    /// Of the `len` bytes that `read` copies out of registered memory, to which no reference may
    /// be made.
    #[inline(never)]
    pub fn of_memory(
        len: usize,
        read: impl FnOnce(&mut [u8]) -> Result<(), Fault>,
    ) -> Result<Self, Fault> {
        let mut scratch: Scratch = [0; _];
        let bytes = scratch.get_mut(..len).ok_or(Fault)?;
        if len > 0 {
            read(bytes)?;
        }
        Ok(Self::of(bytes))
    }

    /// Stands for this payload and then `next`. It never leaves the host.
    #[inline]
    pub fn then(self, next: Self) -> Self {
        Self::of(&(u128::from(self.0) << 64 | u128::from(next.0)).to_ne_bytes())
    }

    /// What a packet with these headers and this payload carries as its digest.
    pub fn seal(self, headers: &Headers) -> u64 {
        let Bth { opcode, dest_qp, psn, solicited, .. } = headers.bth;
        let bth = Bth { opcode, dest_qp, psn, solicited, ..Bth::default() };
        let mut bytes = [0; 64];
        let (len, _) = Headers { bth, digest: Some(self.0), ..*headers }.emit(0, &mut bytes);
        XxHash3_64::oneshot(&bytes[..len])
    }

    /// Makes `headers` those of a digested packet with this payload.
    pub fn attach(self, headers: &mut Headers) {
        headers.bth.opcode = headers.bth.opcode.with_digest();
        headers.digest = Some(self.seal(headers));
    }

    /// Checks that this is the payload that `packet` was sent with, or if it has no digest, the
    /// one that it came with.
    pub fn verify(self, host: &mut impl Host, packet: &PacketView) -> Result<(), Event> {
        let matches = match packet.digest() {
            Some(digest) => self.seal(&packet.packet().headers) == digest,
            None => self == Self::of(packet.payload),
        };
        if matches { Ok(()) } else { Err(mismatch(host)) }
    }
}

#[cold]
pub(crate) fn mismatch(host: &mut impl Host) -> Event {
    host.count(Counter::DigestMismatch);
    Event::DigestMismatch
}
