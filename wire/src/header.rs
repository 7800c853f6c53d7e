//! The transport headers, each to and from its bytes.

use core::time::Duration;

use crate::{Marks, Msn, Opcode, Psn, Qpn};

/// A header, or a field of one, of `N` bytes in network order.
pub trait Field<const N: usize>: Sized {
    fn decode(bytes: [u8; N]) -> Self;
    fn encode(self) -> [u8; N];
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field<{ size_of::<$integer>() }> for $integer {
            #[inline]
            fn decode(bytes: [u8; size_of::<Self>()]) -> Self {
                Self::from_be_bytes(bytes)
            }

            #[inline]
            fn encode(self) -> [u8; size_of::<Self>()] {
                self.to_be_bytes()
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, u64);

#[inline]
pub(crate) fn get<T: Field<N>, const N: usize>(bytes: &[u8], at: usize) -> T {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    T::decode(field)
}

#[inline]
pub(crate) fn put<T: Field<N>, const N: usize>(bytes: &mut [u8], at: usize, value: T) {
    bytes[at..at + N].copy_from_slice(&value.encode());
}

/// The base transport header. Its pad count follows from the payload, so it is not kept here.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Bth {
    pub opcode: Opcode,
    pub solicited: bool,
    pub mig_req: bool,
    pub pkey: u16,
    pub fecn: bool,
    pub becn: bool,
    pub dest_qp: Qpn,
    pub ack_req: bool,
    /// With any, the opcode on the wire is a vendor's.
    pub marks: Marks,
    pub psn: Psn,
}

impl Bth {
    pub const LEN: usize = 12;
    /// Full membership of the default partition.
    pub const DEFAULT_PKEY: u16 = 0xffff;
    /// The byte that holds the pad count and the transport version, and the bits of each.
    pub(crate) const FLAGS: usize = 1;
    pub(crate) const PAD: u8 = 0x30;
    pub(crate) const VERSION: u8 = 0x0f;

    /// A BTH in the default partition, with MigReq set as hardware sets it.
    #[inline]
    pub fn new(opcode: Opcode, dest_qp: Qpn, psn: Psn) -> Self {
        Self { opcode, mig_req: true, pkey: Self::DEFAULT_PKEY, dest_qp, psn, ..Self::default() }
    }

    /// Whether the sender is a member, full or limited, of the default partition.
    #[inline]
    pub fn in_default_partition(&self) -> bool {
        self.pkey | 0x8000 == Self::DEFAULT_PKEY
    }

    /// Gives `marks` to a packet that has been written without any.
    #[inline]
    pub fn set_marks(packet: &mut [u8], marks: Marks) {
        let (opcode, reserved) = marks.wrap(Opcode(packet[0]));
        (packet[0], packet[8]) = (opcode, packet[8] | reserved);
    }

    /// A reserved bit, in the byte that the ICRC leaves out. Only an rfx device that has been heard
    /// from port 4791 is sent it.
    pub(crate) const INVITES_SEGMENTS: (usize, u8) = (4, 0x01);

    /// Has `packet` say that its sender takes frames as the segments of one UDP datagram.
    #[inline]
    pub fn invite_segments(packet: &mut [u8]) {
        packet[Self::INVITES_SEGMENTS.0] |= Self::INVITES_SEGMENTS.1;
    }

    /// Changes the P_Key of a packet that has been written.
    #[inline]
    pub fn set_pkey(packet: &mut [u8], pkey: u16) {
        put(packet, 2, pkey);
    }
}

impl Field<12> for Bth {
    #[inline(always)]
    fn decode(bytes: [u8; 12]) -> Self {
        let [first, second, third] = [get(&bytes, 0), get(&bytes, 4), get::<u32, 4>(&bytes, 8)];
        let (opcode, marks) = Marks::unwrap((first >> 24) as u8, (third >> 24) as u8);
        let bit = |word: u32, index: u32| word >> index & 1 != 0;
        Self {
            opcode,
            marks,
            solicited: bit(first, 23),
            mig_req: bit(first, 22),
            pkey: first as u16,
            fecn: bit(second, 31),
            becn: bit(second, 30),
            dest_qp: Qpn::new(second),
            ack_req: bit(third, 31),
            psn: Psn::new(third),
        }
    }

    #[inline(always)]
    fn encode(self) -> [u8; 12] {
        let (opcode, reserved) = self.marks.wrap(self.opcode);
        let bit = |set: bool, index: u32| u32::from(set) << index;
        let mut bytes = [0; 12];
        bytes[0] = opcode;
        bytes[Self::FLAGS] = (bit(self.solicited, 7) | bit(self.mig_req, 6)) as u8;
        put(&mut bytes, 2, self.pkey);
        put(&mut bytes, 4, bit(self.fecn, 31) | bit(self.becn, 30) | self.dest_qp.get());
        put(&mut bytes, 8, bit(self.ack_req, 31) | u32::from(reserved) << 24 | self.psn.get());
        bytes
    }
}

/// The RDMA extended transport header: the remote range of a WRITE or READ.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Reth {
    pub addr: u64,
    pub rkey: u32,
    pub len: u32,
}

impl Field<16> for Reth {
    #[inline]
    fn decode(bytes: [u8; 16]) -> Self {
        Self { addr: get(&bytes, 0), rkey: get(&bytes, 8), len: get(&bytes, 12) }
    }

    #[inline]
    fn encode(self) -> [u8; 16] {
        let mut bytes = [0; 16];
        put(&mut bytes, 0, self.addr);
        put(&mut bytes, 8, self.rkey);
        put(&mut bytes, 12, self.len);
        bytes
    }
}

/// The atomic extended transport header.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct AtomicEth {
    pub addr: u64,
    pub rkey: u32,
    pub swap_or_add: u64,
    pub compare: u64,
}

impl Field<28> for AtomicEth {
    fn decode(bytes: [u8; 28]) -> Self {
        Self {
            addr: get(&bytes, 0),
            rkey: get(&bytes, 8),
            swap_or_add: get(&bytes, 12),
            compare: get(&bytes, 20),
        }
    }

    fn encode(self) -> [u8; 28] {
        let mut bytes = [0; 28];
        put(&mut bytes, 0, self.addr);
        put(&mut bytes, 8, self.rkey);
        put(&mut bytes, 12, self.swap_or_add);
        put(&mut bytes, 20, self.compare);
        bytes
    }
}

/// The bits of the FLUSH extended transport header.
pub mod feth {
    /// The data is to be visible to every reader.
    pub const GLOBAL: u32 = 0x01;
    /// The data is to survive a loss of power.
    pub const PERSISTENT: u32 = 0x02;
    /// The flush covers the whole region rather than the RETH's range.
    pub const WHOLE_REGION: u32 = 0x10;
}

/// The datagram extended transport header.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub source_qp: Qpn,
}

impl Field<8> for Deth {
    fn decode(bytes: [u8; 8]) -> Self {
        Self { qkey: get(&bytes, 0), source_qp: Qpn::new(get(&bytes, 4)) }
    }

    fn encode(self) -> [u8; 8] {
        (u64::from(self.qkey) << 32 | u64::from(self.source_qp.get())).encode()
    }
}

/// The ACK extended transport header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    pub msn: Msn,
}

impl Field<4> for Aeth {
    #[inline]
    fn decode(bytes: [u8; 4]) -> Self {
        Self { syndrome: bytes[0].into(), msn: Msn::new(u32::decode(bytes)) }
    }

    #[inline]
    fn encode(self) -> [u8; 4] {
        (u32::from(u8::from(self.syndrome)) << 24 | self.msn.get()).encode()
    }
}

/// A responder's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syndrome {
    /// With the five-bit code for the receives that the responder has left.
    Ack {
        credits: u8,
    },
    /// Receiver not ready: try again after this long.
    Rnr(RnrTimer),
    Nak(Nak),
    Reserved(u8),
}

impl Syndrome {
    /// An ACK from a responder that does not count credits.
    pub const ACK: Self = Self::Ack { credits: 0x1f };
}

/// What a NAK complains of. All but `Sequence` end the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0x60,
    InvalidRequest = 0x61,
    RemoteAccess = 0x62,
    RemoteOperation = 0x63,
}

impl From<u8> for Syndrome {
    #[inline(always)]
    fn from(byte: u8) -> Self {
        if byte < 0x20 {
            return Self::Ack { credits: byte };
        }
        core::hint::cold_path();
        match byte {
            0x20..=0x3f => Self::Rnr(RnrTimer::new(byte)),
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            _ => Self::Reserved(byte),
        }
    }
}

impl From<Syndrome> for u8 {
    #[inline]
    fn from(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::Ack { credits } => credits & 0x1f,
            Syndrome::Rnr(timer) => 0x20 | timer.code(),
            Syndrome::Nak(nak) => nak as u8,
            Syndrome::Reserved(byte) => byte,
        }
    }
}

/// The five-bit code for how long a requester waits after an RNR NAK.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// Keeps the low five bits of `code`.
    pub const fn new(code: u8) -> Self {
        Self(code & 0x1f)
    }

    pub const fn code(self) -> u8 {
        self.0
    }

    /// From 10 µs for code 1, doubling every second code. Code 0 is the longest: 655.36 ms.
    pub const fn duration(self) -> Duration {
        Duration::from_micros(match self.0 {
            0 => 655_360,
            1 => 10,
            code if code % 2 == 0 => 10 << (code / 2),
            code => 15 << (code / 2),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_match_the_architecture() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 24, 31];
        let micros = micros.map(|code| RnrTimer::new(code).duration().as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 40_960, 491_520]);
    }

    #[test]
    fn every_syndrome_survives_a_round_trip() {
        for byte in 0..=u8::MAX {
            assert_eq!(u8::from(Syndrome::from(byte)), byte);
        }
    }
}
