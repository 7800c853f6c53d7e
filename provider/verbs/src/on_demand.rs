//! A context's hold on its device.
//!
//! With `--link xdp`, opening the device can reset the NIC. A program that only lists and queries devices
//! must not do that, so the device then opens only when the context first makes something.

use std::sync::{Arc, OnceLock};

use rfx_link::{Interface, Origin, Survey};
use rfx_rnic::{LinkChoice, Mtu, Port};

use crate::boundary::Result;
use crate::device::{self, Lease};
use crate::events::{EventQueue, EventSource};

pub struct OnDemand {
    /// The port's events, and the lease that they need.
    held: OnceLock<(Arc<EventSource>, Lease)>,
    pub number: usize,
    events: Arc<EventQueue>,
    origin: Origin,
}

impl OnDemand {
    pub fn new(number: usize, events: Arc<EventQueue>) -> Result<Self> {
        let this = Self::closed(number, events);
        match nic_at_stake(number).filter(|_| device::link(number).is_none()) {
            // The last process's leaving may have reset the link, and programs give up on a port that is down.
            Some((interface, _)) => _ = interface.await_carrier(),
            None => _ = this.open()?,
        }
        Ok(this)
    }

    /// As [`Self::new`], but it leaves the device alone whatever its link.
    pub fn closed(number: usize, events: Arc<EventQueue>) -> Self {
        Self { held: OnceLock::new(), number, events, origin: Origin::here() }
    }

    pub fn open(&self) -> Result<&Lease> {
        if self.is_inherited() {
            return Err(rfx_rnic::Error::Inherited.into());
        }
        if let Some(lease) = self.if_open() {
            return Ok(lease);
        }
        let lease = Lease::take(self.number)?;
        Ok(&self.held.get_or_init(|| (lease.audience.join(self.events.clone()), lease)).1)
    }

    pub fn if_open(&self) -> Option<&Lease> {
        self.held.get().map(|(_, lease)| lease)
    }

    pub fn port(&self) -> Result<Port> {
        if let Some(lease) = self.if_open() {
            return Ok(lease.port());
        }
        let mut port = device::port(self.number)?;
        // AF_XDP takes no frame of several buffers there.
        if !rfx_link::kernel_is_at_least(6, 6) {
            port.active_mtu = port.active_mtu.min(Mtu::B2048);
        }
        Ok(port)
    }

    /// Whether this is a forked child's copy, which must be left as it is.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

/// What the link of a device that is not yet open will be.
pub fn forecast(number: usize) -> Option<String> {
    let (interface, survey) = nic_at_stake(number)?;
    Some(match survey.forecast(interface.mtu) {
        Some(forecast) => format!("xdp link: {}, as forecast", forecast.mode),
        None => "xdp link: its mode is known once it is used".into(),
    })
}

/// The interface, if opening the device would disturb a NIC. What cannot be told is left for opening to report.
fn nic_at_stake(number: usize) -> Option<(Interface, Survey)> {
    let config = device::config(number).ok().filter(|config| config.link == LinkChoice::Xdp)?;
    let interface = Interface::find(config.interface.as_deref()).ok()?;
    let survey = rfx_link::descriptors::briefly(|| interface.survey()).ok()?;
    (!survey.nic.is_virtual && survey.allows_xdp(&interface)).then_some((interface, survey))
}
