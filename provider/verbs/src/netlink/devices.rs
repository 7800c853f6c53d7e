//! What RDMA netlink says about our devices. The numbers are those of `<rdma/rdma_netlink.h>`.

use std::io;

use super::message::{Body, Request};
use crate::boundary::{EINVAL, ENOENT, EOPNOTSUPP, Result, ensure};
use crate::files::counters::{self, Totals};
use crate::files::{NULL_DEVICE, device_name, port_states, uverbs_name};
use crate::{attach, device};

mod command {
    pub const GET: u16 = 1;
    pub const PORT_GET: u16 = 5;
    pub const SYS_GET: u16 = 6;
    pub const GET_CHARDEV: u16 = 15;
    pub const STAT_GET: u16 = 17;
}

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const PORT_INDEX: u16 = 3;
const CAP_FLAGS: u16 = 4;
const FW_VERSION: u16 = 5;
const NODE_GUID: u16 = 6;
const SYS_IMAGE_GUID: u16 = 7;
const PORT_STATE: u16 = 12;
const PORT_PHYS_STATE: u16 = 13;
const DEV_NODE_TYPE: u16 = 14;
const NDEV_INDEX: u16 = 50;
const NDEV_NAME: u16 = 51;
const NETNS_MODE: u16 = 66;
const DEV_PROTOCOL: u16 = 67;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const CHARDEV_ABI: u16 = 71;
const CHARDEV: u16 = 72;
const STAT_RES: u16 = 75;
const HWCOUNTERS: u16 = 80;
const HWCOUNTER_ENTRY: u16 = 81;
const HWCOUNTER_ENTRY_NAME: u16 = 82;
const HWCOUNTER_ENTRY_VALUE: u16 = 83;
const COPY_ON_FORK: u16 = 93;

/// The index of `rfx0`. A kernel counts its own from 0.
const FIRST_INDEX: u32 = 1_000_000;
/// Added while a device has no interface. libibverbs keeps a GUID for as long as the index stays.
const ABSENT: u32 = 1_000;

/// The messages that answer `request`, or `None` if it is the kernel's business alone.
pub fn answer(
    request: &Request,
    ask_kernel: impl FnOnce() -> io::Result<Vec<Body>>,
) -> Option<Result<Vec<Body>>> {
    if let Some(index) = request.body.number(DEV_INDEX) {
        let number = (index.checked_sub(FIRST_INDEX)? % ABSENT) as usize;
        return (number < device::count()).then(|| about(number, index, request));
    }
    match request.command {
        // Programs default to the first device.
        command::GET if request.is_dump() => Some(
            ask_kernel()
                .map_err(Into::into)
                .map(|theirs| (0..device::count()).map(describe).chain(theirs).collect()),
        ),
        // libibverbs need keep no memory from a forked child.
        command::SYS_GET if !attach::has_kernel_devices() => {
            let theirs = ask_kernel().unwrap_or_default();
            let mode = theirs.first().and_then(|body| body.get(NETNS_MODE)).unwrap_or(&[1]);
            Some(Ok(vec![Body::default().with(NETNS_MODE, mode).with(COPY_ON_FORK, [1])]))
        }
        // librdmacm would check the number of the kernel's node against the channel that we give it.
        command::GET_CHARDEV if request.body.get(CHARDEV_TYPE) == Some(b"rdma_cm\0") => {
            Some(Err(ENOENT))
        }
        _ => None,
    }
}

fn named(number: usize, index: u32) -> Body {
    Body::default().with(DEV_INDEX, index.to_ne_bytes()).with_text(DEV_NAME, &device_name(number))
}

/// A device whose interface is missing is listed too, so that opening it can say what is wrong.
fn describe(number: usize) -> Body {
    const CHANNEL_ADAPTER: u8 = 1;
    let guid = device::port(number).ok().map(|port| u64::from_be_bytes(port.guid));
    let index = FIRST_INDEX + number as u32 + if guid.is_none() { ABSENT } else { 0 };
    let guid = guid.unwrap_or(0).to_ne_bytes();
    named(number, index)
        // Here it is the number of ports.
        .with(PORT_INDEX, 1u32.to_ne_bytes())
        .with(CAP_FLAGS, u64::from(crate::query::CAPABILITIES).to_ne_bytes())
        .with_text(FW_VERSION, env!("CARGO_PKG_VERSION"))
        .with(NODE_GUID, guid)
        .with(SYS_IMAGE_GUID, guid)
        .with(DEV_NODE_TYPE, [CHANNEL_ADAPTER])
        .with_text(DEV_PROTOCOL, "roce")
}

fn about(number: usize, index: u32, request: &Request) -> Result<Vec<Body>> {
    ensure(request.body.number(PORT_INDEX).is_none_or(|port| port == 1), EINVAL)?;
    let of_port = || named(number, index).with(PORT_INDEX, 1u32.to_ne_bytes());
    Ok(vec![match request.command {
        command::GET => describe(number),
        command::PORT_GET => {
            let port = device::port(number)?;
            let [(logical, _), (physical, _)] = port_states(&port);
            of_port()
                .with(PORT_STATE, [logical])
                .with(PORT_PHYS_STATE, [physical])
                .with(NDEV_INDEX, port.index.to_ne_bytes())
                .with_text(NDEV_NAME, &port.interface)
        }
        command::GET_CHARDEV if request.body.get(CHARDEV_TYPE) == Some(b"uverbs\0") => {
            // Only libibverbs asks this.
            attach::warn_unless_adopted();
            Body::default()
                .with(CHARDEV, NULL_DEVICE.to_ne_bytes())
                .with(CHARDEV_ABI, 0u64.to_ne_bytes())
                .with_text(CHARDEV_NAME, &uverbs_name(number))
        }
        command::STAT_GET if request.body.get(STAT_RES).is_none() => {
            let totals = Totals::of(number)?;
            let list = counters::of_hardware().fold(Body::default(), |list, (name, sum)| {
                let entry = Body::default().with_text(HWCOUNTER_ENTRY_NAME, name);
                list.with_nested(
                    HWCOUNTER_ENTRY,
                    entry.with(HWCOUNTER_ENTRY_VALUE, totals.get(sum).to_ne_bytes()),
                )
            });
            of_port().with_nested(HWCOUNTERS, list)
        }
        _ => return Err(EOPNOTSUPP),
    }])
}
