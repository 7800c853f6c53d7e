//! The fields of a datagram, which start and end at any bit.

use core::fmt;
use core::net::Ipv6Addr;
use core::ops::Deref;

use crate::{Psn, Qpn};

/// Where a field lies, in bits from the most significant of the first byte.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub width: usize,
}

impl Span {
    fn bytes(self) -> core::ops::Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    /// How many bits of its last byte follow it.
    fn slack(self) -> usize {
        self.bytes().end * 8 - self.start - self.width
    }

    fn mask(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    fn get(self, data: &[u8]) -> u128 {
        let covering = data[self.bytes()].iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
        covering >> self.slack() & self.mask()
    }

    /// The field's bits must be clear. Those of `value` that do not fit are lost.
    fn put(self, data: &mut [u8], value: u128) {
        let covering = ((value & self.mask()) << self.slack()).to_le_bytes();
        for (byte, bits) in data[self.bytes()].iter_mut().rev().zip(covering) {
            *byte |= bits;
        }
    }
}

pub(super) trait Field: Sized {
    fn get(data: &[u8], span: Span) -> Self;
    fn put(self, data: &mut [u8], span: Span);
}

macro_rules! numbers {
    ($($type:ty: $from:expr, $into:expr;)*) => {$(
        impl Field for $type {
            fn get(data: &[u8], span: Span) -> Self {
                $from(span.get(data))
            }

            fn put(self, data: &mut [u8], span: Span) {
                span.put(data, $into(self).into());
            }
        }
    )*};
}

numbers! {
    bool: |bits| bits != 0, u8::from;
    u8: |bits| bits as u8, u8::from;
    u16: |bits| bits as u16, u16::from;
    u32: |bits| bits as u32, u32::from;
    u64: |bits| bits as u64, u64::from;
    Psn: |bits| Psn::new(bits as u32), Psn::get;
    Qpn: |bits| Qpn::new(bits as u32), Qpn::get;
    Ipv6Addr: Ipv6Addr::from_bits, Ipv6Addr::to_bits;
}

/// A field of `N` bytes that the CM does not interpret. No length travels with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Opaque<const N: usize>(pub [u8; N]);

impl<const N: usize> Opaque<N> {
    /// `pieces` one after another, then zeros. `None` if they do not fit.
    pub fn new(pieces: &[&[u8]]) -> Option<Self> {
        let mut bytes = [0; N];
        let mut rest = &mut bytes[..];
        for piece in pieces {
            rest.split_off_mut(..piece.len())?.copy_from_slice(piece);
        }
        Some(Self(bytes))
    }
}

impl<const N: usize> Deref for Opaque<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<const N: usize> fmt::Debug for Opaque<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        write!(f, "\"{}\"", self[..used].escape_ascii())
    }
}

impl<const N: usize> Field for Opaque<N> {
    fn get(data: &[u8], span: Span) -> Self {
        Self(core::array::from_fn(|i| data[span.start / 8 + i]))
    }

    fn put(self, data: &mut [u8], span: Span) {
        data[span.bytes()].copy_from_slice(&self);
    }
}
