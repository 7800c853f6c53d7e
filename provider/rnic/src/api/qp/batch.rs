//! Posting sends.

use rfx_transport::Target;
use rfx_wire::Qpn;
use smallvec::SmallVec;

use super::{AddressHandle, EXISTS, QueuePair};
use crate::worker::QpGuard;
use crate::{Error, State, Work};

impl QueuePair {
    /// Posts one request.
    #[inline]
    pub fn post(&self, work: Work) -> Result<(), Error> {
        self.post_locked(|batch| batch.post(work))
    }

    /// Posts the requests that `fill` gives, and sends them together once it ends.
    ///
    /// `fill` runs outside the device's locks, so another thread's requests can come between them.
    pub fn post_batch<T>(&self, fill: impl FnOnce(&mut SendBatch) -> T) -> T {
        /// What was posted is sent even if `fill` panics.
        struct Doorbell<'a>(&'a QueuePair);

        impl Drop for Doorbell<'_> {
            fn drop(&mut self) {
                self.0.post_locked(|_| {});
            }
        }

        let _doorbell = Doorbell(self);
        fill(&mut SendBatch(Way::Unlocked(self)))
    }

    /// As [`Self::post_batch`], under one lock. It is for librfx.so, whose `fill` is its own code.
    #[doc(hidden)]
    #[inline]
    pub fn post_locked<T>(&self, fill: impl FnOnce(&mut SendBatch) -> T) -> T {
        if self.device.nic().is_inherited() {
            return fill(&mut SendBatch(Way::Unlocked(self)));
        }
        self.with(|qp| {
            let result = fill(&mut SendBatch(Way::Locked(qp)));
            qp.transmit_posted();
            result
        })
    }
}

/// Takes the requests of [`QueuePair::post_batch`].
pub struct SendBatch<'a, 'b>(Way<'a, 'b>);

enum Way<'a, 'b> {
    Locked(&'a mut QpGuard<'b>),
    Unlocked(&'a QueuePair),
}

impl SendBatch<'_, '_> {
    /// Checks that all of `work` would be accepted now, given suitable destinations. It adds none.
    pub fn admits<'w>(&mut self, work: impl IntoIterator<Item = &'w Work>) -> Result<(), Error> {
        // The iterator is the program's code, so it does not run under the lock.
        let requests: SmallVec<[_; 16]> = work.into_iter().map(|work| &work.0).collect();
        self.with(|qp| qp.transport.admits(requests.into_iter()).map_err(Error::post))
    }

    /// Adds a request. If it is refused, those before it are still sent.
    #[inline(always)]
    pub fn post(&mut self, work: Work) -> Result<(), Error> {
        match &mut self.0 {
            Way::Locked(qp) => post(qp, work, Target::Peer),
            Way::Unlocked(_) => self.post_to(work, Target::Peer),
        }
    }

    #[inline(never)]
    fn post_to(&mut self, work: Work, target: Target) -> Result<(), Error> {
        self.with(|qp| post(qp, work, target))
    }

    /// Adds a SEND on a UD queue pair, for queue pair `qpn` at `address`. A `qkey` with its top
    /// bit set stands for this queue pair's own.
    pub fn post_datagram(
        &mut self,
        work: Work,
        address: &AddressHandle,
        qpn: u32,
        qkey: u32,
    ) -> Result<(), Error> {
        self.with(|qp| {
            let (source, destination) = (qp.env.qp.qpn, Qpn::new(qpn));
            post(qp, work, Target::Datagram { source, destination, qkey })?;
            if qp.transport.state() != State::Error {
                let av = address.towards(source, destination);
                qp.env.nic.network.contacts.send(&av);
                qp.env.qp.datagrams.push_back(av);
            }
            Ok(())
        })
    }

    /// Adds a request on an XRC queue pair, for the peer's shared receive queue `srq`.
    pub fn post_xrc(&mut self, work: Work, srq: u32) -> Result<(), Error> {
        self.post_to(work, Target::Srq(srq & 0xff_ffff))
    }

    #[inline(always)]
    fn with(&mut self, work: impl FnOnce(&mut QpGuard) -> Result<(), Error>) -> Result<(), Error> {
        match &mut self.0 {
            Way::Locked(qp) => work(qp),
            Way::Unlocked(pair) => {
                pair.device.nic().refuse_if_inherited()?;
                pair.device.workers().with_qp(pair.qp, work).expect(EXISTS)
            }
        }
    }
}

#[inline(always)]
fn post(qp: &mut QpGuard, work: Work, target: Target) -> Result<(), Error> {
    qp.step(|qp, _, env| qp.post_send_to(env, work.0, target)).map_err(Error::post)
}

impl std::fmt::Debug for SendBatch<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SendBatch").finish_non_exhaustive()
    }
}
