//! Waiting for connections.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::{Channel, Event, Id, Notice, Offer, PortSpace, Service, reason};
use crate::error::at_most;
use crate::wait::{NO_TIMEOUT, block_on};
use crate::{Connection, Device, Error, QueuePair};

/// A port that takes requests for reliable connections, from rfx or from any rdma_cm program.
///
/// Its descriptor is readable while requests wait; never read from it. Dropping the listener
/// rejects those requests, and leaves the ones that were taken alone.
///
/// ```
/// # use rfx_rnic::*;
/// fn accept_one(device: &Device, qp: QueuePair) -> Result<Connection, Error> {
///     let listener = device.listen(([0, 0, 0, 0], 7471), 16)?;
///     listener.next_blocking().accept(qp, b"")
/// }
/// ```
#[derive(Debug)]
pub struct Listener {
    id: Id,
    channel: Channel,
    local: SocketAddr,
}

impl Device {
    /// Listens on an address of the device, on a loopback address or on a wildcard, which for
    /// IPv6 takes IPv4 too. Port 0 is any that is free. The ports are rdma_cm's, not TCP's.
    ///
    /// Up to `backlog` requests, from 1 to 1024, wait to be taken. The senders of any more retry.
    pub fn listen(&self, address: impl Into<SocketAddr>, backlog: u32) -> Result<Listener, Error> {
        self.nic().refuse_if_inherited()?;
        at_most("the backlog", backlog, 1024)?;
        if backlog == 0 {
            return Err(Error::invalid("a backlog needs room for at least one request"));
        }
        let channel = Channel::pollable().map_err(Error::system("create a socket pair"))?;
        let id = Id::new(self, &channel, PortSpace::Tcp, Service::Rc);
        id.bind(address.into())?;
        id.listen(backlog)?;
        let local = id.info().local.expect("it is bound");
        Ok(Listener { id, channel, local })
    }
}

impl Listener {
    /// The address that it listens on, with the port that was chosen.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The oldest request, if there is one. It never blocks.
    pub fn poll(&self) -> Option<ConnectRequest> {
        self.adopt(self.channel().take()?)
    }

    /// Sleeps until there is a request. Returns `None` only if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<ConnectRequest> {
        block_on(timeout, self.next())
    }

    /// Sleeps until there is a request.
    pub fn next_blocking(&self) -> ConnectRequest {
        self.wait(None).expect(NO_TIMEOUT)
    }

    /// The next request, on any runtime. Dropping the future loses none.
    pub async fn next(&self) -> ConnectRequest {
        loop {
            if let Some(request) = self.adopt(self.channel().next().await) {
                return request;
            }
        }
    }

    /// As [`Self::poll`]. If there is none, the next wakes `waker`.
    pub(crate) fn poll_or_arm(&self, waker: &std::task::Waker) -> Option<ConnectRequest> {
        std::iter::from_fn(|| self.channel().take_or_arm(waker)).find_map(|it| self.adopt(it))
    }

    /// A forked child shares the descriptor, and must not take the parent's signal from it.
    fn channel(&self) -> &Channel {
        assert!(!self.id.device.nic().is_inherited(), "{}", Error::Inherited);
        &self.channel
    }

    fn adopt(&self, notice: Notice) -> Option<ConnectRequest> {
        let Event::Request { key, offer } = notice.event else { return None };
        let id = self.id.adopt(key)?;
        Some(ConnectRequest { peer: id.info().peer?, id, offer })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.descriptor().expect("a listener's channel is pollable")
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// A peer's request for a connection. The peer waits for the answer for about two minutes, unless
/// it has a timeout of its own.
///
/// ```
/// # use rfx_rnic::*;
/// fn answer(request: ConnectRequest, qp: QueuePair) -> Result<Option<Connection>, Error> {
///     if request.private_data().starts_with(b"v1") {
///         request.accept(qp, b"welcome").map(Some)
///     } else {
///         request.reject(b"unknown version").map(|()| None)
///     }
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping a request rejects it"]
pub struct ConnectRequest {
    id: Id,
    offer: Offer,
    peer: SocketAddr,
}

impl ConnectRequest {
    /// The address and port that the peer says it has.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer sent along, padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Connects `qp` to the peer, and sends it up to 196 bytes. It never blocks.
    ///
    /// `qp` must be new or [initialised](QueuePair::init): post its receives and set its commit
    /// mode first. Before sending unasked, wait until the connection is
    /// [established](Connection::established), or the first packets may have to be sent again.
    pub fn accept(self, qp: QueuePair, private_data: &[u8]) -> Result<Connection, Error> {
        Connection::accept(self.id, qp, self.offer, private_data)
    }

    /// Turns the peer down, and sends it up to 148 bytes. With more, it gets none.
    pub fn reject(self, private_data: &[u8]) -> Result<(), Error> {
        self.id.reject(reason::CONSUMER, private_data)
    }
}
