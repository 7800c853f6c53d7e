//! The files in a device's directories, and what each holds.

use std::net::Ipv6Addr;

use rfx_link::Interface;
use rfx_link::descriptors::read_file;
use rfx_rnic::{GidType, LinkInUse, Port};

use super::{counters, device_name, uverbs_name};
use crate::abi::verbs::IBV_PORT_IP_BASED_GIDS;
use crate::boundary::{EINVAL, ENOENT, Result};
use crate::{device, on_demand, query};

#[derive(Clone, Copy)]
pub enum Attribute {
    Constant(&'static str),
    OfDevice(usize, fn(usize) -> Result<String>),
    OfPort(usize, fn(&Port) -> String),
    OfGid(usize, u8, fn(&Port, u8) -> Result<String>),
    Counter(usize, counters::Sum),
}

impl Attribute {
    /// What the file holds now, without its last newline.
    pub fn read(self) -> Result<String> {
        match self {
            Self::Constant(text) => Ok(text.into()),
            Self::OfDevice(number, show) => show(number),
            Self::OfPort(number, show) => Ok(show(&device::port(number)?)),
            Self::OfGid(number, index, show) => show(&device::port(number)?, index),
            Self::Counter(number, sum) => Ok(counters::Totals::of(number)?.get(sum).to_string()),
        }
    }
}

/// The files under `infiniband/rfxN`.
pub fn of_device(number: usize) -> Vec<(String, Attribute)> {
    let constant = Attribute::Constant;
    let of_device = |show| Attribute::OfDevice(number, show);
    let of_port = |show| Attribute::OfPort(number, show);
    let mut files = named([
        ("board_id", of_device(board_id)),
        ("device/numa_node", of_port(numa_node)),
        ("fw_ver", constant(env!("CARGO_PKG_VERSION"))),
        ("node_desc", constant("rfx")),
        ("node_guid", of_port(|port| in_groups(&port.guid))),
        ("node_type", constant("1: CA")),
        ("parent", of_port(|port| port.interface.clone())),
        ("sys_image_guid", of_port(|port| in_groups(&port.guid))),
        ("uevent", of_device(|number| Ok(format!("NAME={}", device_name(number))))),
        ("ports/1/cap_mask", of_port(|_| format!("{IBV_PORT_IP_BASED_GIDS:#010x}"))),
        ("ports/1/lid", constant("0x0")),
        ("ports/1/lid_mask_count", constant("0")),
        ("ports/1/link_layer", constant("Ethernet")),
        ("ports/1/phys_state", of_port(|port| numbered(port_states(port)[1]))),
        ("ports/1/pkeys/0", constant("0xffff")),
        ("ports/1/rate", of_port(rate)),
        ("ports/1/sm_lid", constant("0x0")),
        ("ports/1/sm_sl", constant("0")),
        ("ports/1/state", of_port(|port| numbered(port_states(port)[0]))),
    ]);
    // Each address has an entry for RoCEv2 and one for RoCEv1.
    for index in 0..2 * Interface::MAX_GIDS as u8 {
        let mut add = |directory, show| {
            files.push((
                format!("ports/1/{directory}/{index}"),
                Attribute::OfGid(number, index, show),
            ));
        };
        add("gids", |port, index| Ok(in_groups(&gid(port, index)?.octets())));
        add("gid_attrs/ndevs", |port, index| gid_type(port, index).and(Ok(port.interface.clone())));
        add("gid_attrs/types", |port, index| gid_type(port, index).map(String::from));
    }
    let mut add = |directory, (name, sum)| {
        files.push((format!("ports/1/{directory}/{name}"), Attribute::Counter(number, sum)));
    };
    counters::standard().for_each(|counter| add("counters", counter));
    counters::of_hardware().for_each(|counter| add("hw_counters", counter));
    files
}

/// The files under `infiniband_verbs/uverbs-rfxN`.
pub fn of_uverbs(number: usize) -> Vec<(String, Attribute)> {
    let uevent =
        |number| Ok(format!("MAJOR=1\nMINOR=3\nDEVNAME=infiniband/{}", uverbs_name(number)));
    named([
        ("abi_version", Attribute::Constant("0")),
        // That of /dev/null.
        ("dev", Attribute::Constant("1:3")),
        ("ibdev", Attribute::OfDevice(number, |number| Ok(device_name(number)))),
        ("uevent", Attribute::OfDevice(number, uevent)),
    ])
}

fn named<const N: usize>(files: [(&str, Attribute); N]) -> Vec<(String, Attribute)> {
    files.into_iter().map(|(name, attribute)| (name.into(), attribute)).collect()
}

/// The logical and the physical state, each as InfiniBand numbers and names it.
pub fn port_states(port: &Port) -> [(u8, &'static str); 2] {
    // An open device hears of a change of carrier a little later than the kernel.
    match Port::find(Some(&port.interface)).map_or(port.up, |now| now.up) {
        true => [(4, "ACTIVE"), (5, "LinkUp")],
        false => [(1, "DOWN"), (3, "Disabled")],
    }
}

fn numbered((number, name): (u8, &str)) -> String {
    format!("{number}: {name}")
}

fn rate(port: &Port) -> String {
    let (width, speed) = query::lanes(port.speed.unwrap_or(0));
    let lanes = if width == 1 { 1 } else { 4 };
    let (gigabits, name) = match speed {
        1 => (2.5, "SDR"),
        4 => (10.0, "QDR"),
        32 => (25.0, "EDR"),
        64 => (50.0, "HDR"),
        _ => (100.0, "NDR"),
    };
    format!("{} Gb/sec ({lanes}X {name})", f64::from(lanes) * gigabits)
}

fn numa_node(port: &Port) -> String {
    let node = read_file(format!("/sys/class/net/{}/device/numa_node", port.interface));
    node.map_or("-1".into(), |node| node.trim_end().into())
}

fn gid(port: &Port, index: u8) -> Result<Ipv6Addr> {
    port.gids.get(usize::from(index)).copied().ok_or(ENOENT)
}

/// A kernel refuses an entry that is not in use with EINVAL, which libibverbs expects.
fn gid_type(port: &Port, index: u8) -> Result<&'static str> {
    Ok(match port.gid_type(index).ok_or(EINVAL)? {
        GidType::RoceV1 => "IB/RoCE v1",
        _ => "RoCE v2",
    })
}

/// The one free text that `ibv_devinfo` prints. It reads 256 bytes, and drops a longer line.
fn board_id(number: usize) -> Result<String> {
    let Some(LinkInUse { kind, reason, .. }) = device::link(number) else {
        let unknown = || "its link is chosen when a program opens it".into();
        return Ok(on_demand::forecast(number).unwrap_or_else(unknown));
    };
    let mut line = format!("{kind} link: {reason}");
    line.truncate(line.floor_char_boundary(250));
    Ok(line)
}

fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|pair| format!("{:04x}", u16::from_be_bytes(*pair)));
    groups.collect::<Vec<_>>().join(":")
}
