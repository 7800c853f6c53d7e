//! The sending end.

mod link;
mod reconnect;
mod state;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rfx_transport::session::Fate;
use rfx_wire::session::Purpose;

use self::link::Shared;
use self::state::Stage;
use super::service::Service;
use super::{Deadline, MessageId, Outcome, block_on};
use crate::{Device, Error, Features};

/// Sends messages to one [`Receiver`](super::Receiver), which gets them in order, and each at most once.
///
/// It connects when it first has something to send, and again whenever the connection breaks. It
/// then finds out what has become of each message that was under way. Clones share all that.
///
/// ```no_run
/// # use rfx_rnic::{Config, Device, Error, message::{Outcome, Sender}};
/// # async fn run() -> Result<(), Error> {
/// let sender = Sender::new(&Device::open(&Config::default())?, ([192, 0, 2, 1], 7471))?;
/// if let Outcome::Committed(reply) = sender.send("a record", std::time::Duration::from_secs(5)).await? {
///     println!("stored at {reply:?}");
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Sender(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    _service: Service,
    shared: Arc<Shared>,
}

impl Sender {
    /// A sender to the receiver at `address`. It also tries any other address that the receiver tells of.
    pub fn new(device: &Device, address: impl Into<SocketAddr>) -> Result<Self, Error> {
        Self::with_routes(std::slice::from_ref(device), &[address.into()])
    }

    /// As [`Self::new`], by way of any of `devices`, to any of the `addresses` of one receiver.
    pub fn with_routes(devices: &[Device], addresses: &[SocketAddr]) -> Result<Self, Error> {
        if devices.is_empty() || addresses.is_empty() {
            return Err(Error::invalid("a sender needs at least one device and one address"));
        }
        for device in devices {
            device.nic().refuse_if_inherited()?;
            if !device.nic().config.extensions.contains(Features::REFLECTION) {
                return Err(Error::invalid("a sender needs the reflection extension; turn it on"));
            }
        }
        let shared = Arc::new(Shared::new());
        let reconnector = reconnect::Reconnector::new(shared.clone(), devices, addresses);
        let _service = Service::start("rfx-sender", shared.bell.clone(), || reconnector.run())?;
        Ok(Self(Arc::new(Handle { _service, shared })))
    }

    /// Sends a message, and ends with its outcome. A `Vec` is sent from where it lies.
    ///
    /// An error means that the receiver has not got it and never will: it is longer than the receiver
    /// takes, or there was no connection or no room in the window before the deadline. If the deadline
    /// passes later, or the future is dropped, the message is not sent again.
    pub async fn send(
        &self,
        bytes: impl Into<Vec<u8>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Outcome, Error> {
        Ok(self.admit(Purpose::Message, bytes.into(), deadline.into(), true).await?.await)
    }

    /// As [`Self::send`], on the calling thread.
    pub fn send_blocking(
        &self,
        bytes: impl Into<Vec<u8>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Outcome, Error> {
        block_on(self.send(bytes, deadline))
    }

    /// As [`Self::send`], but it ends once the message is on its way, so that one task can have many under way.
    pub async fn start(
        &self,
        bytes: impl Into<Vec<u8>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Pending, Error> {
        self.admit(Purpose::Message, bytes.into(), deadline.into(), false).await
    }

    /// As [`Self::start`], on the calling thread.
    pub fn start_blocking(
        &self,
        bytes: impl Into<Vec<u8>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Pending, Error> {
        block_on(self.start(bytes, deadline))
    }

    /// Finds out what has become of a message, which may be another sender's, and from before a restart.
    ///
    /// `None` means that it was not committed and never will be, so it can be sent anew. For a message that
    /// the receiver does not remember, the answer is that of its [`recall`](super::ReceiverOptions::recall).
    pub async fn ask(
        &self,
        id: MessageId,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<Outcome>, Error> {
        let known = || self.0.shared.lock().map(|state| state.late_fate(id));
        let fate = match known()? {
            Some(fate) => fate,
            None => {
                let question = id.to_bytes().into();
                let mut pending =
                    self.admit(Purpose::Question, question, deadline.into(), true).await?;
                let answer = std::future::poll_fn(|cx| pending.0.poll_fate(cx)).await;
                // The verdict of an earlier message of ours comes before this answer.
                known()?.unwrap_or(answer)
            }
        };
        Ok(outcome_of(fate, id))
    }

    /// As [`Self::ask`], on the calling thread.
    pub fn ask_blocking(
        &self,
        id: MessageId,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<Outcome>, Error> {
        block_on(self.ask(id, deadline))
    }

    /// With `is_awaited`, the caller goes on to wait for the outcome.
    async fn admit(
        &self,
        purpose: Purpose,
        bytes: Vec<u8>,
        deadline: Deadline,
        is_awaited: bool,
    ) -> Result<Pending, Error> {
        let (ticket, number) = self.0.shared.enter(purpose, bytes, deadline)?;
        let mut task = Task { sender: self.clone(), ticket, is_over: false };
        let number = match number {
            Some(number) => number,
            None => std::future::poll_fn(|cx| task.poll_admission(cx)).await?,
        };
        if !is_awaited {
            self.0.shared.set_aside(ticket);
        }
        Ok(Pending(task, MessageId { sender: self.0.shared.session, number }))
    }
}

fn outcome_of(fate: Fate, id: MessageId) -> Option<Outcome> {
    match fate {
        Fate::Committed(reply) => Some(Outcome::Committed(reply)),
        Fate::Rejected(reason) => Some(Outcome::Rejected(reason)),
        Fate::NotReceived => None,
        Fate::Unknown => Some(Outcome::Unknown(id)),
    }
}

/// One message's place in the sender's state, from its call until its outcome is taken.
#[derive(Debug)]
struct Task {
    sender: Sender,
    ticket: u64,
    is_over: bool,
}

impl Task {
    fn poll_admission(&mut self, cx: &mut Context) -> Poll<Result<u64, Error>> {
        self.sender.0.shared.poll(self.ticket, cx.waker(), |stage| match stage {
            Stage::Waiting { .. } => None,
            Stage::Sent(number) | Stage::Settled(number, _) => Some((Ok(*number), false)),
            Stage::Refused(error) => Some((Err(std::mem::replace(error, Error::TimedOut)), false)),
        })
    }

    fn poll_fate(&mut self, cx: &mut Context) -> Poll<Fate> {
        assert!(!self.is_over, "a future was polled after it had ended");
        let fate = self.sender.0.shared.poll(self.ticket, cx.waker(), |stage| match stage {
            Stage::Settled(_, fate) => Some((std::mem::replace(fate, Fate::Unknown), true)),
            _ => None,
        });
        self.is_over = fate.is_ready();
        fate
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if !self.is_over {
            self.sender.0.shared.abandon(self.ticket);
        }
    }
}

/// A message that is on its way, and a future of its outcome.
///
/// If it is dropped, the message is not sent again after a break, and [`Sender::ask`] gives its outcome.
///
/// ```no_run
/// # fn run(sender: rfx_rnic::message::Sender) -> Result<(), rfx_rnic::Error> {
/// let timeout = std::time::Duration::from_secs(5);
/// let pending = [sender.start_blocking("one", timeout)?, sender.start_blocking("two", timeout)?];
/// let outcomes = pending.map(|pending| pending.wait());
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the message may yet be rejected"]
pub struct Pending(Task, MessageId);

impl Pending {
    /// What the receiver sees as [`Message::id`](super::Message::id).
    pub fn id(&self) -> MessageId {
        self.1
    }

    /// Blocks until there is an outcome.
    pub fn wait(self) -> Outcome {
        block_on(self)
    }
}

impl Future for Pending {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Outcome> {
        let id = self.1;
        // Only a message that nobody waits for is withdrawn.
        self.0.poll_fate(cx).map(|fate| outcome_of(fate, id).unwrap_or(Outcome::Unknown(id)))
    }
}
