//! A checked packet whose headers are decoded only when they are asked for.

use crate::header::{Field, get};
use crate::opcode::{Extension, Meaning};
use crate::{
    Aeth, AtomicEth, Bth, Deth, Error, Headers, Marks, Opcode, Operation, Packet, Psn, Qpn, Reth,
    Service,
};

/// The bytes of a packet, from its BTH through its payload. [`Packet`] is the same, decoded.
#[derive(Debug, Clone, Copy)]
pub struct PacketView<'a> {
    meaning: &'static Meaning,
    pub(crate) bth: &'a [u8; Bth::LEN],
    extensions: &'a [u8],
    pub payload: &'a [u8],
    pub marks: Marks,
}

impl<'a> PacketView<'a> {
    /// Checks the bytes between the UDP header and the ICRC.
    ///
    /// All that follows the BTH of a reserved opcode is payload.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (bth, rest) = bytes.split_first_chunk::<{ Bth::LEN }>().ok_or(Error::Truncated)?;
        let mut view = Self::split(bth, rest)?;
        if bth[Bth::FLAGS] & (Bth::PAD | Bth::VERSION) | bytes.len() as u8 & 3 != 0 {
            core::hint::cold_path();
            if bth[Bth::FLAGS] & Bth::VERSION != 0 || !bytes.len().is_multiple_of(4) {
                return Err(Error::Malformed);
            }
            let pad = usize::from((bth[Bth::FLAGS] & Bth::PAD) >> 4);
            let len = view.payload.len().checked_sub(pad).ok_or(Error::Truncated)?;
            view.payload = &view.payload[..len];
        }
        Ok(view)
    }

    /// Parts what follows `bth` into the headers that its opcode calls for, and the rest.
    #[inline(always)]
    fn split(bth: &'a [u8; Bth::LEN], rest: &'a [u8]) -> Result<Self, Error> {
        let (mut meaning, mut marks) = (Opcode(bth[0]).meaning(), Marks::empty());
        if meaning.may_be_marked {
            core::hint::cold_path();
            let opcode;
            (opcode, marks) = Marks::unwrap(bth[0], bth[8]);
            meaning = opcode.meaning();
        }
        let (extensions, payload) =
            rest.split_at_checked(meaning.extensions_len.into()).ok_or(Error::Truncated)?;
        Ok(Self { meaning, bth, extensions, payload, marks })
    }

    /// A copy, for a call that is rare and not inlined. Were that given `self`, the view would have
    /// to be built in memory for every packet.
    #[inline(always)]
    pub fn spill(&self) -> Self {
        *self
    }

    /// The same headers, with another payload.
    fn with_payload<'b>(&self, payload: &'b [u8]) -> PacketView<'b>
    where
        'a: 'b,
    {
        PacketView { payload, ..*self }
    }

    #[inline]
    pub fn packet(&self) -> Packet<'a> {
        let headers = Headers {
            bth: self.bth(),
            rdeth: self.extension(Extension::Rdeth),
            deth: self.deth(),
            xrceth: self.xrceth(),
            feth: self.feth(),
            reth: self.reth(),
            atomic: self.atomic(),
            aeth: self.aeth(),
            atomic_ack: self.atomic_ack(),
            immediate: self.immediate(),
            ieth: self.ieth(),
            digest: self.digest(),
        };
        Packet { headers, payload: self.payload }
    }
}

/// The BTH.
impl PacketView<'_> {
    #[inline(always)]
    pub fn bth(&self) -> Bth {
        Bth::decode(*self.bth)
    }

    /// Without any marks.
    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        self.meaning.opcode
    }

    #[inline(always)]
    pub fn solicited(&self) -> bool {
        self.bth[Bth::FLAGS] & 0x80 != 0
    }

    #[inline(always)]
    pub fn dest_qp(&self) -> Qpn {
        Qpn::new(get(self.bth, 4))
    }

    #[inline(always)]
    pub fn ack_req(&self) -> bool {
        self.bth[8] & 0x80 != 0
    }

    #[inline(always)]
    pub fn psn(&self) -> Psn {
        Psn::new(get(self.bth, 8))
    }
}

/// What the opcode says. A reserved one has no operation, and is none of the rest.
impl PacketView<'_> {
    #[inline(always)]
    pub fn service(&self) -> Option<Service> {
        self.meaning.service
    }

    #[inline(always)]
    pub fn operation(&self) -> Option<Operation> {
        self.meaning.operation
    }

    #[inline(always)]
    pub fn is_first(&self) -> bool {
        self.meaning.is_first
    }

    #[inline(always)]
    pub fn is_last(&self) -> bool {
        self.meaning.is_last
    }

    #[inline(always)]
    pub fn is_send(&self) -> bool {
        self.meaning.is_send
    }

    #[inline(always)]
    pub fn is_write(&self) -> bool {
        self.meaning.is_write
    }

    #[inline(always)]
    pub fn is_response(&self) -> bool {
        self.meaning.is_response
    }

    /// Whether it is a SEND, WRITE or ACK of RC, with no marks, no digest and no key to invalidate.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.meaning.is_plain && self.marks.is_empty()
    }

    #[inline(always)]
    pub fn has(&self, extension: Extension) -> bool {
        self.meaning.offsets[extension as usize] != Meaning::ABSENT
    }
}

macro_rules! extensions {
    ($($name:ident: $type:ty = $extension:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(&self) -> Option<$type> {
            self.extension(Extension::$extension)
        }
    )*};
}

/// The extension headers, as [`Headers`] describes them.
impl PacketView<'_> {
    extensions! {
        deth: Deth = Deth,
        xrceth: u32 = Xrceth,
        feth: u32 = Feth,
        reth: Reth = Reth,
        atomic: AtomicEth = Atomic,
        aeth: Aeth = Aeth,
        atomic_ack: u64 = AtomicAck,
        immediate: u32 = Immediate,
        ieth: u32 = Ieth,
        digest: u64 = Digest,
    }

    #[inline(always)]
    fn extension<T: Field<N>, const N: usize>(&self, extension: Extension) -> Option<T> {
        // An absent header's offset lies beyond all of them.
        let at = usize::from(self.meaning.offsets[extension as usize]);
        Some(T::decode(self.extensions.get(at..at + N)?.try_into().ok()?))
    }
}

impl Packet<'_> {
    /// Shows `look` this packet as a view. Its headers must be those that its opcode calls for.
    #[inline]
    pub fn with_view<T>(&self, look: impl FnOnce(&PacketView) -> T) -> T {
        let mut bytes = [0; Bth::LEN + Extension::ALL_LEN];
        self.headers.emit(0, &mut bytes);
        let (bth, rest) = bytes.split_first_chunk().expect("it starts with a BTH");
        let view = PacketView::split(bth, rest).expect("it has room for every header");
        look(&view.with_payload(self.payload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Longer than the headers of any opcode.
    const LEN: usize = 72;

    /// A packet with every opcode and every value of the byte that marks move it to. No other byte
    /// is like the rest, so a field that is read from the wrong place shows.
    fn packets() -> impl Iterator<Item = [u8; LEN]> {
        (0..=u16::MAX).map(u16::to_be_bytes).map(|[opcode, moved]| {
            let mut bytes = core::array::from_fn(|index| index as u8 + 0x80);
            (bytes[0], bytes[Bth::FLAGS], bytes[4], bytes[8]) = (opcode, moved << 6, 0, moved);
            bytes
        })
    }

    #[test]
    fn what_a_view_shows_is_written_back_as_it_was() {
        for mut bytes in packets() {
            let packet = PacketView::parse(&bytes).unwrap().packet();
            let (mut written, has_marks) = ([0; LEN], !packet.headers.bth.marks.is_empty());
            assert_eq!(packet.emit(&mut written), LEN);
            packet.with_view(|view| assert_eq!(view.packet(), packet));
            // Without marks, the bits beside AckReq are reserved. So is a DETH's fifth byte.
            if packet.headers.deth.is_some() {
                bytes[Bth::LEN + 4 * usize::from(packet.headers.rdeth.is_some()) + 4] = 0;
            }
            bytes[8] &= if has_marks { 0xff } else { 0x80 };
            assert_eq!(written, bytes);
        }
    }

    #[test]
    fn a_view_agrees_with_the_decoded_packet() {
        for bytes in packets() {
            let view = PacketView::parse(&bytes).unwrap();
            let headers = view.packet().headers;
            let Bth { opcode, marks, solicited, dest_qp, ack_req, psn, .. } = headers.bth;
            assert_eq!((view.opcode(), view.marks), (opcode, marks));
            assert_eq!((view.solicited(), view.ack_req()), (solicited, ack_req));
            assert_eq!((view.dest_qp(), view.psn()), (dest_qp, psn));
            assert_eq!((view.service(), view.operation()), (opcode.service(), opcode.operation()));

            let is = |test: fn(Operation) -> bool| opcode.operation().is_some_and(test);
            assert_eq!(view.is_first(), is(|it| it.position().is_first()));
            assert_eq!(view.is_last(), is(|it| it.position().is_last()));
            assert_eq!(view.is_send(), is(Operation::is_send));
            assert_eq!(view.is_write(), is(Operation::is_write));
            assert_eq!(view.is_response(), is(Operation::is_response));
            let is_plain = opcode.service() == Some(Service::Rc)
                && is(|it| it.is_send() || it.is_write() || it == Operation::Ack)
                && marks.is_empty()
                && (headers.digest, headers.ieth) == (None, None);
            assert_eq!(view.is_plain(), is_plain, "{opcode:?}");

            for (extension, is_present) in [
                (Extension::Rdeth, headers.rdeth.is_some()),
                (Extension::Deth, headers.deth.is_some()),
                (Extension::Xrceth, headers.xrceth.is_some()),
                (Extension::Feth, headers.feth.is_some()),
                (Extension::Reth, headers.reth.is_some()),
                (Extension::Atomic, headers.atomic.is_some()),
                (Extension::Aeth, headers.aeth.is_some()),
                (Extension::AtomicAck, headers.atomic_ack.is_some()),
                (Extension::Immediate, headers.immediate.is_some()),
                (Extension::Ieth, headers.ieth.is_some()),
                (Extension::Digest, headers.digest.is_some()),
            ] {
                assert_eq!(view.has(extension), is_present, "{opcode:?} {extension:?}");
            }
        }
    }

    #[test]
    fn a_cut_packet_is_taken_only_with_whole_words_and_all_its_headers_and_pad() {
        for mut bytes in packets().filter(|bytes| bytes[8] < 0x80) {
            let headers_len = LEN - PacketView::parse(&bytes).unwrap().payload.len();
            for pad in 0..4 {
                bytes[Bth::FLAGS] = (pad as u8) << 4;
                for len in 0..=LEN {
                    let payload = PacketView::parse(&bytes[..len]).ok().map(|view| view.payload);
                    let is_whole = len.is_multiple_of(4) && len >= headers_len + pad;
                    assert_eq!(payload, is_whole.then(|| &bytes[headers_len..len - pad]));
                }
            }
        }
    }

    #[test]
    fn another_transport_version_is_refused() {
        for (mut bytes, version) in packets().zip((1..16).cycle()) {
            bytes[Bth::FLAGS] |= version;
            assert_eq!(PacketView::parse(&bytes).err(), Some(Error::Malformed));
        }
    }
}
