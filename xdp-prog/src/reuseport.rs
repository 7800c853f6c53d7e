//! The classic BPF program that tells the kernel which of the sockets on one port gets a datagram.
//!
//! It sees the UDP payload, and returns a socket's index in the kernel's list. For an index beyond
//! that, the kernel chooses by a hash of the addresses.

use libc::{BPF_B, BPF_H, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM, sock_filter};

use crate::classic_asm::Code;
use crate::layout::*;

/// The sockets that share UDP port 4791 on an interface.
#[derive(Clone, Debug, Default)]
pub struct PortSharing {
    /// How many low bits of a QP number lie below its slot.
    pub slot_shift: u32,
    pub members: Vec<PortMember>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortMember {
    pub slot: u8,
    pub index: u8,
    /// Its program takes connection requests.
    pub listens: bool,
}

impl PortSharing {
    /// A datagram that starts with this word goes to the index in its second. It is no BTH, since
    /// its version is not 0.
    pub const ROLL_CALL: u32 = 0xffff_7266;

    pub fn program(&self) -> Vec<sock_filter> {
        let mut code = Code::default();
        code.load(BPF_W, 0).if_equal(Self::ROLL_CALL, |code| code.load(BPF_W, 4).return_loaded());
        code.load(BPF_W, BTH_DESTINATION).and(QPN_MASK);
        code.unless_equal(MANAGEMENT_QP, |code| self.by_slot(code));
        code.if_hello(0, &|code| self.by_slot(code));
        code.if_frame_reaches(CM_REMOTE_ID + 4, |code| {
            code.load(BPF_B, MANAGEMENT_CLASS).if_equal(CLASS_CM, |code| self.cm(code));
        });
        pick(&mut code, self.members.iter());
        code.finish()
    }

    /// The IDs of an exchange have their slot where QP numbers do. A request has none of ours yet.
    fn cm(&self, code: &mut Code) {
        let by_id = |code: &mut Code, at| self.by_slot(code.load(BPF_W, at).and(QPN_MASK));
        code.load(BPF_H, MANAGEMENT_ATTRIBUTE);
        code.if_equal(CM_SIDR_REP, |code| by_id(code, CM_LOCAL_ID));
        code.unless_equal(CM_REQ, |code| {
            code.unless_equal(CM_SIDR_REQ, |code| by_id(code, CM_REMOTE_ID));
        });
        if self.members.iter().any(|member| member.listens) {
            pick(code, self.members.iter().filter(|member| member.listens));
        }
    }

    /// Ends with the socket of the number that was last loaded.
    fn by_slot(&self, code: &mut Code) {
        code.shift_right(self.slot_shift);
        for member in &self.members {
            code.return_if_equal(member.slot.into(), member.index.into());
        }
        code.keep();
    }
}

/// Ends with any of `members`, which then passes the datagram on. The choice is random, so that a
/// retry gets past a process that is stopped.
fn pick<'a>(code: &mut Code, members: impl Iterator<Item = &'a PortMember> + Clone) {
    let count = members.clone().count().max(1) as u32;
    code.load(BPF_W, SKF_AD_OFF + SKF_AD_RANDOM).modulo(count);
    (0..).zip(members).for_each(|(draw, member)| code.return_if_equal(draw, member.index.into()));
    code.keep();
}
