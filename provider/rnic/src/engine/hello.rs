//! Hellos: they come to QP1, but are for one RC queue pair.

use rfx_transport::Offer;
use rfx_wire::{Frame, Hello, Qpn};

use super::{Batch, Engine};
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
    pub(super) fn deliver_hello(&self, frame: &Frame, hello: &Hello, batch: &mut Batch) {
        if let Some(qp) = self.find_qp(hello.addressee()).filter(|qp| qp.kind == QpType::Rc)
            && qp.receive(self, batch.now, frame, &mut batch.callbacks).is_ok()
        {
            batch.touched.push(qp);
        }
    }
}
