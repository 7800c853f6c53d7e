//! Choosing and opening a device's links.

use std::sync::Arc;

use rfx_link::{
    Capture, Error, Interface, Links, MAX_JUMBO_FRAME, Offload, Slot, UdpLinks, XdpUse,
};

use crate::LinkChoice;
use crate::network::LinkSet;

/// A device's links, its slot, and the longest frame that the links' buffers hold.
type Opened = (LinkSet, Arc<Slot>, usize);

pub(super) fn open_links(
    interface: &Interface,
    choice: LinkChoice,
    capture: Option<&Arc<Capture>>,
) -> Result<Opened, Error> {
    let opener = Opener { interface, capture };
    let is_memchecked = rfx_usermem::checkers::memcheck::is_running();
    match choice {
        // Valgrind does not know the call that attaches the program, and prints a warning of that.
        LinkChoice::Auto if is_memchecked => opener.without_xdp("valgrind is running"),
        LinkChoice::Auto => opener.fastest(),
        LinkChoice::Xdp => Ok(opener.raw(Links::open(interface, XdpUse::Required)?, "", None)),
        LinkChoice::Packet => Ok(opener.raw(
            Links::open(interface, XdpUse::Never)?,
            "the packet link was asked for",
            None,
        )),
        LinkChoice::Udp => opener.udp("the UDP link was asked for"),
    }
}

struct Opener<'a> {
    interface: &'a Interface,
    capture: Option<&'a Arc<Capture>>,
}

impl Opener<'_> {
    /// AF_XDP, or else the UDP link. The packet link is left for when UDP's port is taken.
    fn fastest(&self) -> Result<Opened, Error> {
        let no_xdp = match Links::open(self.interface, XdpUse::Considerate) {
            Ok(links) => return Ok(self.raw(links, "", self.offload())),
            Err(error) => error,
        };
        let mut opened = self.without_xdp(&no_xdp.cause())?;
        if let Error::AnotherProgram { .. } = no_xdp {
            (opened.0.in_use.obstructed, opened.0.in_use.reason) = (true, no_xdp.to_string());
        }
        Ok(opened)
    }

    fn without_xdp(&self, why: &str) -> Result<Opened, Error> {
        match self.udp(why) {
            Err(taken @ Error::PortTaken { .. }) => {
                let links = Links::open(self.interface, XdpUse::Never).map_err(|_| taken)?;
                Ok(self.raw(links, &format!("{why}, and UDP port 4791 is taken"), self.offload()))
            }
            opened => opened,
        }
    }

    /// `why` says why there is no AF_XDP, if there is none.
    fn raw(&self, mut links: Links, why: &str, offload: Option<Offload>) -> Opened {
        self.capture.inspect(|capture| capture.tap(&mut links));
        let mut reason = links.xdp_mode.map_or(why.into(), |mode| mode.to_string());
        if links.spares_link {
            reason += ", since native XDP may reset the link";
        }
        let (slot, max_frame) = (links.slot.clone(), links.max_frame);
        (LinkSet::ethernet(links, offload, reason), slot, max_frame)
    }

    fn udp(&self, why: &str) -> Result<Opened, Error> {
        let mut links = UdpLinks::open(self.interface)?;
        self.capture.inspect(|capture| capture.tap_udp(&mut links));
        let slot = links.slot.clone();
        Ok((LinkSet::udp(links, self.offload(), why.into()), slot, MAX_JUMBO_FRAME))
    }

    /// A device works without, only more slowly.
    fn offload(&self) -> Option<Offload> {
        let mut offload = Offload::open(self.interface).ok()?;
        self.capture.inspect(|capture| capture.tap_offload(&mut offload));
        Some(offload)
    }
}
