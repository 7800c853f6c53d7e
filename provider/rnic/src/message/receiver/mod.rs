//! The receiving end.

mod accept;
mod intake;
mod message;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rfx_wire::session::Label;

use self::intake::Shared;
pub use self::message::Message;
use super::service::Service;
use super::{MessageId, Verdict, block_on};
use crate::error::at_most;
use crate::limits::MAX_MESSAGE;
use crate::{Device, Error, wait};

type Recall = Arc<dyn Fn(MessageId) -> Option<Verdict> + Send + Sync>;

/// A receiver's limits.
///
/// ```
/// let mut options = rfx_rnic::message::ReceiverOptions::default();
/// options.max_len = 16 << 20;
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct ReceiverOptions {
    /// The longest message, in bytes. 1 MiB by default.
    pub max_len: u32,
    /// How many messages of one sender may be undecided, up to 16,384. 256 by default.
    pub window: u32,
    /// How many bytes of one [`Sender`](super::Sender) may be undecided. 64 MiB by default.
    pub window_bytes: u32,
    /// How many bytes of all senders may wait for the program to receive them. Each connection can
    /// exceed that by one message. 256 MiB by default.
    pub max_unread: usize,
    /// How many connections it takes. 4,096 by default.
    pub max_connections: usize,
    /// Receiving a message commits it. By default, only the program does.
    pub commit_on_receipt: bool,
    recall: Option<Recall>,
}

impl Default for ReceiverOptions {
    fn default() -> Self {
        Self {
            max_len: 1 << 20,
            window: 256,
            window_bytes: 64 << 20,
            max_unread: 256 << 20,
            max_connections: 4096,
            commit_on_receipt: false,
            recall: None,
        }
    }
}

impl ReceiverOptions {
    /// Has `recall` answer [questions](super::Sender::ask) about messages that the receiver does not
    /// remember, as after a restart. Without it, their outcome stays unknown.
    ///
    /// It returns the verdict that the program has stored under that [identity](Message::id), or `None` if
    /// the message was not committed. It runs on the receiver's thread, which accepts no connection meanwhile.
    pub fn recall(
        &mut self,
        recall: impl Fn(MessageId) -> Option<Verdict> + Send + Sync + 'static,
    ) {
        self.recall = Some(Arc::new(recall));
    }

    fn check(&self) -> Result<(), Error> {
        if self.window == 0 || self.max_unread == 0 {
            return Err(Error::invalid("a receiver's window and max_unread must be at least 1"));
        }
        at_most("the window", self.window, Label::MAX_WINDOW)?;
        at_most("the longest message", self.max_len, MAX_MESSAGE)
    }
}

impl fmt::Debug for ReceiverOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ReceiverOptions");
        fields.field("max_len", &self.max_len).field("window", &self.window).finish_non_exhaustive()
    }
}

/// Takes the messages of any number of senders: [`Sender`](super::Sender)s, and verbs programs that
/// connect by rdma_cm and post plain SENDs.
///
/// Clones share it. Once all are dropped it takes no more connections, and those that it has end when
/// its last [`Message`] is decided.
///
/// ```no_run
/// # use rfx_rnic::{Config, Device, Error, message::Receiver};
/// # async fn run(mut log: Vec<Vec<u8>>) -> Result<(), Error> {
/// let receiver = Receiver::bind(&Device::open(&Config::default())?, ([0, 0, 0, 0], 7471))?;
/// loop {
///     let mut message = receiver.recv().await?;
///     log.push(message.take_bytes());
///     message.commit_with(log.len().to_le_bytes())?;
/// }
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Receiver(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    _service: Service,
    shared: Arc<Shared>,
    local: SocketAddr,
}

impl Receiver {
    /// Listens on an address of the device, or on a wildcard, with the default options. The ports are
    /// rdma_cm's, and 0 is any that is free.
    pub fn bind(device: &Device, address: impl Into<SocketAddr>) -> Result<Self, Error> {
        Self::bind_with(std::slice::from_ref(device), address, &ReceiverOptions::default())
    }

    /// As [`Self::bind`], on each of `devices`. With several, `address` has to be a wildcard.
    pub fn bind_with(
        devices: &[Device],
        address: impl Into<SocketAddr>,
        options: &ReceiverOptions,
    ) -> Result<Self, Error> {
        options.check()?;
        if devices.is_empty() {
            return Err(Error::invalid("a receiver needs at least one device"));
        }
        let (mut local, mut listeners) = (address.into(), Vec::new());
        for device in devices {
            let listener = device.listen(local, 1024)?;
            local = listener.local_addr();
            listeners.push(listener);
        }
        let shared = Arc::new(Shared::new(devices, options)?);
        let acceptor = accept::Acceptor { shared: shared.clone(), listeners };
        let _service = Service::start("rfx-receiver", shared.bell.clone(), || acceptor.run())?;
        Ok(Self(Arc::new(Handle { _service, shared, local })))
    }

    /// The address that it listens on, with the port that was chosen.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// The next message. Dropping the future loses none. It fails only if every interface is removed.
    pub async fn recv(&self) -> Result<Message, Error> {
        self.0
            .shared
            .next(|ready| ready.pop_front())
            .await
            .map(|mail| self.0.shared.hand_over(mail))
    }

    /// As [`Self::recv`], on the calling thread.
    pub fn recv_blocking(&self) -> Result<Message, Error> {
        block_on(self.recv())
    }

    /// As [`Self::recv_blocking`], but `None` once `timeout` has passed, which may be zero.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Message>, Error> {
        self.0.shared.look()?;
        wait::block_on(Some(timeout), self.recv()).transpose()
    }

    /// All the messages that are waiting, up to `max`, once there is one: a group to commit together.
    pub async fn recv_many(&self, max: usize) -> Result<Vec<Message>, Error> {
        self.0.shared.look()?;
        let some = self.0.shared.next(|ready| {
            (!ready.is_empty()).then(|| Vec::from_iter(ready.drain(..max.clamp(1, ready.len()))))
        });
        Ok(some.await?.into_iter().map(|mail| self.0.shared.hand_over(mail)).collect())
    }

    /// As [`Self::recv_many`], on the calling thread.
    pub fn recv_many_blocking(&self, max: usize) -> Result<Vec<Message>, Error> {
        block_on(self.recv_many(max))
    }
}
