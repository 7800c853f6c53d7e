//! What we keep of the kernel's replies.

use std::net::IpAddr;

use netlink_packet_core::{DecodeError, Emitable, NlasIterator, ParseableParametrized};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkLayerType,
    LinkXdp, VlanProtocol, VlanQosMapping,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia,
};

use crate::Vlan;

/// A network device of any kind.
#[derive(Debug, Default)]
pub struct Device {
    pub name: String,
    pub index: u32,
    /// Present on Ethernet only.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub loopback: bool,
    pub enabled: bool,
    pub carrier: bool,
    /// As many as the driver could ever use.
    pub max_rx_queues: u32,
    pub xdp_program: Option<u32>,
    pub vlan: Option<Vlan>,
    /// It is a bond or a team.
    pub bond: bool,
    /// Software made it, as with veth, bridges and macvlan.
    pub is_virtual: bool,
    /// It shows none of the offloads of the NIC under it, though a generic program would change those.
    pub is_ipvlan: bool,
    /// The bond or bridge that it belongs to.
    pub controller: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Route {
    pub interface: u32,
    pub gateway: Option<IpAddr>,
    /// The address to send from, if none was named.
    pub source: Option<IpAddr>,
    pub metric: u32,
    pub mtu: Option<u32>,
}

#[derive(Debug)]
pub struct Neighbour {
    pub mac: [u8; 6],
    /// Nothing has confirmed the address lately.
    pub stale: bool,
}

/// Goes attribute by attribute, so that one which a newer kernel has changed cannot hide a device.
pub fn parse_device(payload: &[u8]) -> Result<Device, DecodeError> {
    let header = LinkHeader::parse(payload)?;
    let mut device = Device {
        index: header.index,
        loopback: header.flags.contains(LinkFlags::Loopback),
        enabled: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Device::default()
    };
    let (mut parent, mut parent_is_elsewhere) = (None, false);
    for attribute in NlasIterator::new(&payload[header.buffer_len()..]) {
        match LinkAttribute::parse_with_param(&attribute?, header.interface_family) {
            Ok(LinkAttribute::IfName(name)) => device.name = name,
            Ok(LinkAttribute::Mtu(mtu)) => device.mtu = mtu,
            Ok(LinkAttribute::NumRxQueues(queues)) => device.max_rx_queues = queues,
            Ok(LinkAttribute::Address(mac)) if header.link_layer_type == LinkLayerType::Ether => {
                device.mac = mac.try_into().ok();
            }
            Ok(LinkAttribute::Xdp(xdp)) => {
                device.xdp_program = xdp.iter().find_map(|attribute| match attribute {
                    LinkXdp::ProgId(id) => Some(*id),
                    _ => None,
                });
            }
            Ok(LinkAttribute::Controller(index)) => device.controller = Some(index),
            Ok(LinkAttribute::Link(index)) => parent = Some(index),
            Ok(LinkAttribute::LinkNetNsId(_)) => parent_is_elsewhere = true,
            Ok(LinkAttribute::LinkInfo(infos)) => {
                for info in infos {
                    match info {
                        LinkInfo::Kind(kind) => {
                            device.is_virtual = true;
                            device.is_ipvlan = matches!(kind, InfoKind::IpVlan | InfoKind::IpVtap);
                            device.bond = kind == InfoKind::Bond || kind.to_string() == "team"
                        }
                        LinkInfo::Data(InfoData::Vlan(settings)) => {
                            device.vlan = parse_vlan(settings)
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    let parent = parent.filter(|_| !parent_is_elsewhere);
    device.vlan = device.vlan.take().zip(parent).map(|(vlan, parent)| Vlan { parent, ..vlan });
    Ok(device)
}

fn parse_vlan(settings: Vec<InfoVlan>) -> Option<Vlan> {
    let mut vlan = Vlan::default();
    for setting in settings {
        match setting {
            InfoVlan::Id(id) => vlan.id = id,
            InfoVlan::Protocol(protocol) if protocol != VlanProtocol::Ieee8021Q => return None,
            InfoVlan::EgressQos(map) => {
                vlan.priorities.extend(map.iter().filter_map(|entry| match *entry {
                    VlanQosMapping::Mapping(from, to) => Some((from, to)),
                    _ => None,
                }));
            }
            _ => {}
        }
    }
    Some(vlan)
}

pub fn usable_address(message: &AddressMessage) -> Option<(u32, IpAddr)> {
    if message.header.flags.contains(AddressHeaderFlags::Dadfailed) {
        return None;
    }
    // Where both are given, `Address` is the far end of a point-to-point link.
    let (mut local, mut address) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(*ip),
            AddressAttribute::Address(ip) => address = Some(*ip),
            _ => {}
        }
    }
    Some((message.header.index, local.or(address)?))
}

pub fn unicast_route(message: &RouteMessage) -> Option<Route> {
    let mut route = Route::default();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.interface = *index,
            RouteAttribute::MultiPath(hops) => route.interface = hops.first()?.interface_index,
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| match metric {
                    RouteMetric::Mtu(mtu) => Some(*mtu),
                    _ => None,
                });
            }
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Gateway(RouteAddress::Inet(ip))
            | RouteAttribute::Via(RouteVia::Inet(ip)) => route.gateway = Some((*ip).into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip))
            | RouteAttribute::Via(RouteVia::Inet6(ip)) => route.gateway = Some((*ip).into()),
            RouteAttribute::PrefSource(RouteAddress::Inet(ip)) => route.source = Some((*ip).into()),
            RouteAttribute::PrefSource(RouteAddress::Inet6(ip)) => {
                route.source = Some((*ip).into())
            }
            _ => {}
        }
    }
    (message.header.kind == RouteType::Unicast).then_some(route)
}

/// The kernel includes the link-layer address only while it is valid.
pub fn resolved_neighbour(message: &NeighbourMessage) -> Option<Neighbour> {
    let mac = message.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(mac) => mac.as_slice().try_into().ok(),
        _ => None,
    })?;
    Some(Neighbour { mac, stale: message.header.state == NeighbourState::Stale })
}
