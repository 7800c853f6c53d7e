//! PSNs that do not wrap.

use std::ops::{Add, AddAssign, Sub};

use rfx_wire::Psn;

/// A packet's place in a connection. Its low 24 bits are the PSN.
///
/// One 2 GiB message can span half of all PSNs, so a queue of them cannot be ordered by PSN.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seq(u64);

impl Seq {
    /// The start of a connection, with room below for the PSNs that lie before it.
    pub fn start(psn: Psn) -> Self {
        Self(1 << 24 | u64::from(psn.get()))
    }

    #[inline]
    pub fn psn(self) -> Psn {
        Psn::new(self.0 as u32)
    }

    #[inline]
    pub fn get(self) -> u64 {
        self.0
    }

    /// The place with this PSN that is nearest to `self`. [`Self::start`] has left room for it.
    #[inline]
    pub fn nearest(self, psn: Psn) -> Self {
        Self(self.0.wrapping_add_signed(psn.since(self.psn()).into()))
    }

    #[inline]
    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Add<u32> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self(self.0 + u64::from(packets))
    }
}

impl AddAssign<u32> for Seq {
    #[inline]
    fn add_assign(&mut self, packets: u32) {
        *self = *self + packets;
    }
}

impl Sub for Seq {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}
