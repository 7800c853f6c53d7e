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
    pub fn with_payload<'b>(&self, payload: &'b [u8]) -> PacketView<'b>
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
    pub fn pkey(&self) -> u16 {
        get(self.bth, 2)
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
