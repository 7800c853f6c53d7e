//! Choosing and opening a device's links.

use std::sync::Arc;

use rfx_link::{Capture, Error, Interface, Links, MAX_JUMBO_FRAME, Slot, UdpLinks, XdpUse};

use crate::LinkChoice;
use crate::network::LinkSet;

/// Also returns the device's slot, and the longest frame that the links' buffers hold.
pub(super) fn open_links(
    interface: &Interface,
    choice: LinkChoice,
    capture: Option<&Arc<Capture>>,
) -> Result<(LinkSet, Arc<Slot>, usize), Error> {
    let udp = |reason: String| {
        let mut links = UdpLinks::open(interface)?;
        capture.inspect(|capture| capture.tap_udp(&mut links));
        let slot = links.slot.clone();
        Ok((LinkSet::udp(links, reason), slot, MAX_JUMBO_FRAME))
    };
    let xdp = match choice {
        LinkChoice::Auto => XdpUse::Preferred,
        LinkChoice::Xdp => XdpUse::Required,
        LinkChoice::Packet => XdpUse::Never,
        LinkChoice::Udp => return udp("the UDP link was asked for".into()),
    };
    let mut links = match (Links::open(interface, xdp), choice) {
        (Err(Error::NoRawFrames { .. }), LinkChoice::Auto) => {
            return udp("this process may not send raw frames, which takes CAP_NET_RAW".into());
        }
        (Err(Error::NotEthernet { interface }), LinkChoice::Auto) => {
            return udp(format!("{interface:?} is not Ethernet"));
        }
        (links, _) => links?,
    };
    capture.inspect(|capture| capture.tap(&mut links));
    let (slot, max_frame) = (links.slot.clone(), links.max_frame);
    Ok((LinkSet::ethernet(links), slot, max_frame))
}
