//! What sysfs and `/dev` would hold for `rfx0`, `rfx1` and so on, made up as libibverbs asks for it.
//!
//! Nothing is on disk, so nothing can go stale, be left behind or be tampered with.

use rfx_rnic::{GidType, LinkInUse, Port};

use crate::boundary::{EINVAL, ENOENT, Result};
use crate::device;

/// Named unlike any kernel's `uverbsN`.
pub fn uverbs_name(number: usize) -> String {
    format!("uverbs-rfx{number}")
}

/// The device with this [`uverbs_name`], which may be padded with NULs.
pub fn number_of_uverbs(name: &[u8]) -> Option<usize> {
    number_of(str::from_utf8(name).ok()?.trim_end_matches('\0').strip_prefix("uverbs-")?)
}

fn number_of(name: &str) -> Option<usize> {
    let digits = name.strip_prefix("rfx")?;
    (0..device::count()).find(|number| number.to_string() == digits)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    /// A directory, or the command device.
    Node,
    Text(String),
}

fn text(text: impl Into<String>) -> Result<Entry> {
    Ok(Entry::Text(text.into()))
}

/// Where sysfs is, if `path` is its directory of verbs devices.
pub fn root_of_listing(path: &str) -> Option<&str> {
    path.strip_suffix("/class/infiniband_verbs")
}

pub fn is_node(path: &str) -> bool {
    let name = path.strip_prefix("/dev/infiniband/").unwrap_or(path);
    number_of_uverbs(name.as_bytes()).is_some() || matches!(within_device(path), Some((_, None)))
}

/// What lies at `path`, or `None` if that is the kernel's business.
pub fn at(path: &str) -> Option<Result<Entry>> {
    if is_node(path) {
        Some(Ok(Entry::Node))
    } else if path.ends_with("/class/infiniband_verbs/abi_version") {
        // The same on every kernel, but missing from one without RDMA.
        Some(text("6"))
    } else {
        let (number, rest) = within_device(path)?;
        Some(device_attribute(number, rest?))
    }
}

/// What lies at `name` in a device's directory under `infiniband_verbs`.
pub fn in_uverbs(number: usize, name: &str) -> Result<Entry> {
    match name {
        "ibdev" => text(format!("rfx{number}")),
        // That of /dev/null, which libibverbs gets as the command device.
        "dev" => text("1:3"),
        _ => Err(ENOENT),
    }
}

/// The device whose directory `path` names, and any path within that.
fn within_device(path: &str) -> Option<(usize, Option<&str>)> {
    let mut parts = path.split_once("/class/infiniband/")?.1.splitn(2, '/');
    Some((number_of(parts.next()?)?, parts.next()))
}

fn device_attribute(number: usize, path: &str) -> Result<Entry> {
    let gid = |port: &Port, index: &str| {
        index.parse().ok().and_then(|index: usize| port.gids.get(index).copied()).ok_or(ENOENT)
    };
    // A kernel refuses an entry that is not in use with EINVAL, which libibverbs expects.
    let kind = |port: &Port, index: &str| {
        gid(port, index)?;
        index.parse().ok().and_then(|index| port.gid_type(index)).ok_or(EINVAL)
    };
    match path.split('/').collect::<Vec<_>>()[..] {
        ["node_type"] => text("1: CA"),
        ["node_guid"] => text(in_groups(&device::port(number)?.guid)),
        ["board_id"] => match device::link(number) {
            Some(link) => text(board_id(&link)),
            None => text(crate::on_demand::forecast(number).ok_or(ENOENT)?),
        },
        ["ports", "1", "pkeys", "0"] => text("0xffff"),
        ["ports", "1", "gids", index] => {
            text(in_groups(&gid(&device::port(number)?, index)?.octets()))
        }
        ["ports", "1", "gid_attrs", "types", index] => match kind(&device::port(number)?, index)? {
            GidType::RoceV1 => text("IB/RoCE v1"),
            _ => text("RoCE v2"),
        },
        ["ports", "1", "gid_attrs", "ndevs", index] => {
            let port = device::port(number)?;
            kind(&port, index).and(text(port.interface))
        }
        _ => Err(ENOENT),
    }
}

/// The one free text that `ibv_devinfo` prints. It reads 256 bytes, and drops a longer line.
fn board_id(link: &LinkInUse) -> String {
    let mut line = format!("{} link: {}", link.kind, link.reason);
    line.truncate(line.floor_char_boundary(250));
    line
}

fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|pair| format!("{:04x}", u16::from_be_bytes(*pair)));
    groups.collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_paths_are_answered() {
        assert_eq!(at("/sys/class/infiniband/rfx0"), Some(Ok(Entry::Node)));
        assert_eq!(at("/sys/class/infiniband/rfx0/ports/1/pkeys/0"), Some(text("0xffff")));
        assert_eq!(at("/sys/class/infiniband/rfx0/hca_type"), Some(Err(ENOENT)));
        for theirs in ["/sys/class/infiniband/rfx01/node_type", "/dev/infiniband/uverbs0", "ibdev"]
        {
            assert_eq!(at(theirs), None);
        }
    }
}
