//! What the length of a refused packet shows of the peer's path MTU.

use rfx_wire::Mtu;

use crate::Host;
use crate::host::Context;

/// A packet has shown that the two ends of a connection have different path MTUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnequalMtu {
    pub ours: Mtu,
    pub theirs: Mtu,
    /// The packet was its message's last and need not have been full, so `theirs` is a lower bound.
    pub or_more: bool,
}

impl UnequalMtu {
    fn shown_by(len: u32, is_last: bool, ours: Mtu) -> Option<Self> {
        let theirs = Mtu::ALL.into_iter().find(|mtu| mtu.bytes() >= len)?;
        let differs = if is_last { theirs > ours } else { theirs != ours && theirs.bytes() == len };
        differs.then_some(Self { ours, theirs, or_more: is_last && theirs < Mtu::B4096 })
    }
}

impl<H: Host> Context<'_, H> {
    /// Tells the host if another path MTU explains the `len` bytes of a refused packet.
    #[cold]
    pub fn report_unequal_mtu(&mut self, len: u32, is_last: bool) {
        if let Some(unequal) = UnequalMtu::shown_by(len, is_last, self.params.mtu) {
            self.host.met_unequal_mtu(unequal);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_length_that_another_path_mtu_explains_is_blamed_on_it() {
        let shown = |len, is_last| {
            UnequalMtu::shown_by(len, is_last, Mtu::B1024).map(|it| (it.theirs.bytes(), it.or_more))
        };
        assert_eq!(shown(256, false), Some((256, false)));
        assert_eq!(shown(2048, false), Some((2048, false)));
        assert_eq!(shown(1025, true), Some((2048, true)));
        assert_eq!(shown(3000, true), Some((4096, false)));
        for (len, is_last) in [(0, false), (1024, false), (2000, false), (512, true), (4097, true)]
        {
            assert_eq!(shown(len, is_last), None);
        }
    }
}
