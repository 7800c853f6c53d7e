//! Opens all that a device needs on an interface, with AF_XDP or without.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rfx_xdp_prog::Mode;

use crate::local::LocalLink;
use crate::{
    Claim, Error, Firewall, Interface, Link, MAX_FRAME, MAX_JUMBO_FRAME, Nic, Node, PacketLink,
    Slot, XdpLink, XdpMode, between_forks,
};

/// How long to wait for a busy queue, with and without another link to fall back on. The queue of
/// a process that has ended is free within tens of milliseconds, unless the machine is overloaded.
const QUEUE_WAIT: Duration = Duration::from_secs(1);
const QUEUE_WAIT_IF_REQUIRED: Duration = Duration::from_secs(3);
/// How long to wait for an owner that may be exiting, when there is nothing to fall back on.
const OWNER_WAIT_IF_REQUIRED: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpUse {
    /// In generic mode, where that harms nothing. Opening fails at once if it would, or another device has it.
    Considerate,
    /// In the best mode that the driver has.
    Required,
    Never,
}

/// One device's links. In a forked child they are closed, and carry nothing.
#[derive(Debug)]
pub struct Links {
    /// Receives the slot's frames, on the one device that has the interface's queues.
    pub xdp: Option<Link>,
    /// Receives QP1's frames, multicast and datagrams, and the slot's other frames if AF_XDP does not.
    pub packet: Link,
    /// Tells which of those frames the host's input rules accept.
    pub firewall: Arc<Firewall>,
    /// Receives the frames that `firewall` has held, once the rules have accepted them.
    pub accepted: Link,
    /// Leads to every device on the interface, this one included.
    pub local: Link,
    pub slot: Arc<Slot>,
    pub xdp_mode: Option<XdpMode>,
    /// The driver may have a better mode, which was passed over since it could reset the link.
    pub spares_link: bool,
    /// The longest frame that the buffers hold, whatever the MTU.
    pub max_frame: usize,
    /// Where the NIC is, and so the links' memory.
    pub node: Option<Node>,
}

impl Links {
    pub fn open(interface: &Interface, xdp: XdpUse) -> Result<Self, Error> {
        let Some(node) = Node::of(interface) else { return Self::open_anywhere(interface, xdp) };
        let links = node.prefer(|| Self::open_anywhere(interface, xdp))?;
        Ok(Self { node: Some(node), ..links })
    }

    /// No fork falls within the opening of a link, so a child either closes all of it or never had it.
    fn open_anywhere(interface: &Interface, xdp: XdpUse) -> Result<Self, Error> {
        if interface.is_layer_3 {
            return Err(Error::NotEthernet { interface: interface.name.clone() });
        }
        let slot = Arc::new(Slot::take(interface)?);
        let spares_link = xdp == XdpUse::Considerate && !interface.device()?.is_virtual;
        let xdp = (xdp != XdpUse::Never).then(|| open_xdp(interface, &slot, xdp)).transpose()?;
        // Cells for the largest frames are twice the size, so there are half as many.
        let cells = if interface.mtu as usize > MAX_FRAME { 1024 } else { 2048 };
        let packet = between_forks(|| PacketLink::open(interface, slot.qpns(), cells))?.into();
        let firewall = between_forks(|| Firewall::open(interface, slot.qpns()))
            .map_err(Error::system("open the raw IP sockets that follow the firewall"))?;
        let local = between_forks(|| LocalLink::open(slot.clone()))
            .map_err(Error::system("connect to the interface's other rfx devices"))?;

        let max_frame = xdp.as_ref().map_or(MAX_JUMBO_FRAME, XdpLink::frame_limit);
        let (xdp_mode, xdp) = (xdp.as_ref().map(XdpLink::mode), xdp.map(Link::from));
        let (firewall, local) = (Arc::new(firewall), Arc::new(local).into());
        let accepted = firewall.link();
        Ok(Self {
            xdp,
            packet,
            firewall,
            accepted,
            local,
            slot,
            xdp_mode,
            spares_link,
            max_frame,
            node: None,
        })
    }
}

/// The claim comes first, since it tells at once that a live process has the queues. A queue that is
/// busy could also be one that the kernel is still freeing.
fn open_xdp(interface: &Interface, slot: &Slot, wish: XdpUse) -> Result<XdpLink, Error> {
    // The program would run on the members, and a socket takes frames from its own device alone.
    if interface.bonded {
        return Err(Error::Bond { interface: interface.name.clone() });
    }
    // A process that can never have the queues must not hold the claim, even for a moment.
    XdpLink::check_permission(interface)?;
    let device = interface.device()?;
    let (mode, owner_wait, queue_wait) = match wish {
        XdpUse::Required => (None, OWNER_WAIT_IF_REQUIRED, QUEUE_WAIT_IF_REQUIRED),
        // A native program resets most NICs. On a veth it turns off the segmentation offload that TCP lives on.
        _ => match Nic::of(&device).harm_of_generic_xdp() {
            Some(harm) => return Err(Error::Harmful { interface: device.name, harm }),
            None => (Some(Mode::Generic), Duration::ZERO, QUEUE_WAIT),
        },
    };
    let claim = claim_queues(interface, slot, owner_wait)?;
    let link = between_forks(|| XdpLink::open_in(mode, interface, slot.qpns(), queue_wait))?;
    if wish == XdpUse::Required && !device.is_virtual {
        // It waits even if there was none before, since the last process's leaving resets the link too.
        interface.await_carrier()?;
    }
    Ok(link.holding(claim))
}

fn claim_queues(interface: &Interface, slot: &Slot, patience: Duration) -> Result<Claim, Error> {
    let deadline = Instant::now() + patience;
    loop {
        match slot.claim("xdp").map_err(Error::system("claim the interface's queues"))? {
            Some(claim) => return Ok(claim),
            None if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            None => return Err(Error::AnotherRfx { interface: interface.name.clone() }),
        }
    }
}
