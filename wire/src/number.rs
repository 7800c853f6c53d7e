//! The transport's 24-bit numbers, and the path MTU.

use core::fmt;
use core::ops::{Add, Sub};

const MASK: u32 = 0x00ff_ffff;

macro_rules! u24 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name(u32);

        impl $name {
            /// Keeps the low 24 bits of `value`.
            #[inline]
            pub const fn new(value: u32) -> Self {
                Self(value & MASK)
            }

            /// The number itself, below 2²⁴.
            #[inline]
            pub const fn get(self) -> u32 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#08x}", self.0)
            }
        }
    };
}

u24! {
    /// A packet sequence number. It wraps, so it has distances but no total order.
    Psn
}
u24! {
    /// A queue pair number.
    Qpn
}
u24! {
    /// A message sequence number: how many messages a responder has completed.
    Msn
}

impl Psn {
    /// How far this PSN lies after `other`: negative for the 2²³ PSNs before it.
    #[inline]
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl Sub<u32> for Psn {
    type Output = Self;

    #[inline]
    fn sub(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_sub(packets))
    }
}

impl Msn {
    /// The MSN after one more message.
    #[inline]
    pub const fn next(self) -> Self {
        Self::new(self.0 + 1)
    }
}

/// A path MTU: the most payload that one packet carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1024 bytes.
    B1024,
    /// 2048 bytes.
    B2048,
    /// 4096 bytes.
    B4096,
}

impl Mtu {
    /// Every path MTU, smallest first.
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The MTU in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// How many packets a message of `len` bytes takes. An empty one takes one.
    #[inline]
    pub fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_distance_crosses_the_wrap() {
        let last = Psn::new(MASK);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!(Psn::new(2).since(last), 3);
        assert_eq!(last.since(Psn::new(2)), -3);
        assert_eq!((last + (1 << 23)).since(last), -(1 << 23));
    }

    #[test]
    fn packets_round_up() {
        let packets = [0, 1, 1024, 1025].map(|len| Mtu::B1024.packets(len));
        assert_eq!(packets, [1, 1, 1, 2]);
        assert_eq!(Mtu::B256.packets(1 << 31), 1 << 23);
    }
}
