//! XRC domains.

mod relay;

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rfx_link::{Claim, Slot};

use self::relay::Relay;
use crate::limits::MAX_QUEUE_PAIRS;
use crate::switchboard::{Line, Switchboard};
use crate::worker::{Srq, Xrc};
use crate::{Device, Error, QpOptions, QpType, QueuePair, sys};

/// The shared receive queues that one XRC connection can reach.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let (xrc, cq) = (device.xrc_domain(), device.completion_queue(16)?);
/// let (target, receives) = (xrc.queue_pair()?, domain.xrc_receive_queue(&xrc, &cq, 16, 1)?);
/// println!("senders connect to {}, and name {:?}", target.endpoint(), receives.number());
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct XrcDomain {
    pub(super) device: Device,
    pub(super) xrc: Arc<Xrc>,
    _membership: Option<Arc<Membership>>,
}

/// A process's part in a domain that it shares with others.
#[derive(Debug)]
struct Membership {
    _switchboard: Switchboard,
    relay: Arc<Relay>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.relay.close();
    }
}

/// The name of a domain that the processes of one user share on an interface.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct XrcName(String);

impl XrcName {
    /// Where the process that has this queue or queue pair offers `service`.
    pub fn of(&self, service: &str, number: u32) -> String {
        self.of_slot(service, Slot::of(number))
    }

    fn of_slot(&self, service: &str, slot: u8) -> String {
        format!("{}/{service}/{slot}", self.0)
    }

    /// Whether any process has the domain open.
    pub fn is_in_use(&self) -> bool {
        (0..Slot::COUNT).any(|slot| match Line::dial(&self.of_slot(relay::SERVICE, slot)) {
            Ok(_) => true,
            Err(error) => error.kind() == std::io::ErrorKind::WouldBlock,
        })
    }
}

impl Device {
    /// Creates an XRC domain, for the queues of this process.
    pub fn xrc_domain(&self) -> XrcDomain {
        XrcDomain { device: self.clone(), xrc: Arc::default(), _membership: None }
    }

    /// Names the shared domain with this `key`, of up to 40 bytes. No other process gets past this
    /// call while the claim lives, so that of two who would create the domain only one does.
    #[doc(hidden)]
    pub fn xrc_name(&self, key: &str) -> Result<(XrcName, Option<Claim>), Error> {
        /// A holder that takes longer has been stopped, and must not hold everyone up.
        const PATIENCE: Duration = Duration::from_secs(5);
        let (name, start) = (format!("xrc/{key}"), Instant::now());
        loop {
            let claim =
                self.nic().slot.claim(&name).map_err(Error::system("name the XRC domain"))?;
            if claim.is_some() || start.elapsed() > PATIENCE {
                return Ok((XrcName(format!("rfx/{}/{name}", self.nic().port().index)), claim));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Joins a shared domain. Its targets in any process reach its queues in all, for as long as
    /// both have not dropped the domain.
    #[doc(hidden)]
    pub fn join_xrc_domain(&self, name: &XrcName) -> Result<XrcDomain, Error> {
        let domain = self.xrc_domain();
        let relay = Arc::new(Relay::new(name.clone(), self.weak_engine()));
        let _ = domain.xrc.elsewhere.set(relay.clone());
        let (device, xrc) = (self.clone(), domain.xrc.clone());
        let address = name.of_slot(relay::SERVICE, self.nic().slot.number());
        let _switchboard =
            Switchboard::open(&address, move |line| relay::serve(&device, &xrc, line))
                .map_err(Error::system("share the XRC domain"))?;
        Ok(XrcDomain { _membership: Some(Arc::new(Membership { _switchboard, relay })), ..domain })
    }
}

impl XrcDomain {
    /// Creates the receiving end of an XRC connection. It has no queues or memory of its own.
    pub fn queue_pair(&self) -> Result<QueuePair, Error> {
        let unused = self.device.completion_queue(1)?;
        let options = QpOptions { kind: QpType::XrcReceive, ..QpOptions::new(&unused, &unused) };
        QueuePair::new(&self.device.protection_domain(), &options, Some(self.xrc.clone()))
    }

    /// Returns the queue's number, which tells the other processes where to find it.
    pub(super) fn add(&self, srq: Arc<Srq>) -> Result<u32, Error> {
        let mut queues = self.xrc.queues.write();
        if queues.len() >= MAX_QUEUE_PAIRS as usize {
            return Err(Error::Exhausted("the XRC domain has its limit of 65536 queues"));
        }
        loop {
            let number = self.device.nic().slot.id(sys::random());
            if let Entry::Vacant(entry) = queues.entry(number) {
                entry.insert(srq);
                return Ok(number);
            }
        }
    }
}
