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
        self.post_locked(|queue| queue.post(work))
    }

    /// Posts the requests that `fill` gives, and sends them together once it ends.
    ///
    /// `fill` runs outside the device's locks, so another thread's requests can come between them.
    pub fn post_batch<T>(&self, fill: impl FnOnce(&mut SendBatch) -> T) -> T {
        /// What was posted is sent even if `fill` panics.
        struct Doorbell<'a>(&'a QueuePair);

        impl Drop for Doorbell<'_> {
            fn drop(&mut self) {
                let _ = self.0.post_locked(|_| Ok::<_, Error>(()));
            }
        }

        let _doorbell = Doorbell(self);
        fill(&mut SendBatch(self))
    }

    /// As [`Self::post_batch`], under one lock. It is for librfx.so, whose `fill` is its own code.
    #[doc(hidden)]
    #[inline(always)]
    pub fn post_locked<E: From<Error>>(
        &self,
        fill: impl FnOnce(&mut SendQueue) -> Result<(), E>,
    ) -> Result<(), E> {
        self.device.nic().refuse_if_inherited()?;
        self.with(
            #[inline(always)]
            |qp| {
                let result = fill(&mut SendQueue(qp));
                qp.transmit_posted();
                result
            },
        )
    }
}

/// Takes the requests of [`QueuePair::post_batch`].
///
/// ```
/// # use rfx_rnic::*;
/// fn send_all(qp: &QueuePair, records: &[Slice]) -> Result<(), Error> {
///     qp.post_batch(|batch| records.iter().try_for_each(|&record| batch.post(Work::send(record))))
/// }
/// ```
#[derive(Debug)]
pub struct SendBatch<'a>(&'a QueuePair);

impl SendBatch<'_> {
    /// Checks that all of `work` would be accepted now, given suitable destinations. It adds none.
    pub fn admits<'w>(&mut self, work: impl IntoIterator<Item = &'w Work>) -> Result<(), Error> {
        // The iterator is the program's code, so it does not run under the lock.
        let work: SmallVec<[_; 16]> = work.into_iter().collect();
        self.with(|queue| queue.admits(work.into_iter()))
    }

    /// Adds a request. If it is refused, those before it are still sent.
    pub fn post(&mut self, work: Work) -> Result<(), Error> {
        self.with(|queue| queue.post(work))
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
        self.with(|queue| queue.post_datagram(work, address, qpn, qkey))
    }

    /// Adds a request on an XRC queue pair, for the peer's shared receive queue `srq`.
    pub fn post_xrc(&mut self, work: Work, srq: u32) -> Result<(), Error> {
        self.with(|queue| queue.post_xrc(work, srq))
    }

    fn with(&self, work: impl FnOnce(&mut SendQueue) -> Result<(), Error>) -> Result<(), Error> {
        let QueuePair { device, qp, .. } = self.0;
        device.nic().refuse_if_inherited()?;
        device.workers().with_qp(*qp, |qp| work(&mut SendQueue(qp))).expect(EXISTS)
    }
}

/// A send queue whose worker is locked. Its methods are those of [`SendBatch`].
#[doc(hidden)]
pub struct SendQueue<'a, 'b>(&'a mut QpGuard<'b>);

impl SendQueue<'_, '_> {
    pub fn admits<'w>(&mut self, work: impl Iterator<Item = &'w Work>) -> Result<(), Error> {
        self.0.transport.admits(work.map(|work| &work.0)).map_err(Error::post)
    }

    #[inline(always)]
    pub fn post(&mut self, work: Work) -> Result<(), Error> {
        self.post_to(work, Target::Peer)
    }

    pub fn post_datagram(
        &mut self,
        work: Work,
        address: &AddressHandle,
        qpn: u32,
        qkey: u32,
    ) -> Result<(), Error> {
        let (source, destination) = (self.0.env.qp.qpn, Qpn::new(qpn));
        self.post_to(work, Target::Datagram { source, destination, qkey })?;
        let QpGuard { transport, env, .. } = self.0;
        if transport.state() != State::Error {
            let av = address.towards(source, destination);
            env.nic.network.contacts.send(&av);
            env.qp.datagrams.push_back(av);
        }
        Ok(())
    }

    pub fn post_xrc(&mut self, work: Work, srq: u32) -> Result<(), Error> {
        self.post_to(work, Target::Srq(srq & 0xff_ffff))
    }

    #[inline(always)]
    fn post_to(&mut self, work: Work, target: Target) -> Result<(), Error> {
        let QpGuard { transport, env, .. } = self.0;
        transport.post_send_to(env, work.0, target).map_err(Error::post)
    }
}

impl std::fmt::Debug for SendQueue<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SendQueue").finish_non_exhaustive()
    }
}
