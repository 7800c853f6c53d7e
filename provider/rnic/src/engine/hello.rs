//! Hellos: they come to QP1, but are for one RC queue pair.

use rfx_transport::{Offer, Time};
use rfx_wire::{Frame, Hello, Qpn};

use super::{Engine, Touched};
use crate::{QpType, sys};

impl Engine {
    /// What a new queue pair tells its peers.
    pub fn offer(&self, qpn: Qpn) -> Offer {
        let (features, max_frame) =
            (self.config.extensions, self.lanes.wire.link.max_frame() as u32);
        Offer { qpn, features, max_frame, epoch: sys::random() }
    }

    /// Every process on the host sees each hello, and a peer may be the first to connect. So one
    /// that finds no connection is not counted as dropped.
    #[cold]
    pub(super) fn deliver_hello(
        &self,
        now: Time,
        frame: &Frame,
        hello: &Hello,
        touched: &mut Touched,
    ) {
        if let Some(qp) = self.find_qp(hello.addressee()).filter(|qp| qp.kind == QpType::Rc)
            && qp.with(self, now, |session| session.receive(frame)).is_ok()
        {
            touched.push(qp);
        }
    }
}
