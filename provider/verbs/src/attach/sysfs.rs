//! What sysfs and `/dev` would hold for `rfx0`, made up as libibverbs asks for it.
//!
//! Nothing is on disk, so nothing can go stale, be left behind or be tampered with.

use rfx_rnic::{LinkInUse, Port};

use crate::boundary::{ENOENT, Result};
use crate::device;

/// Named unlike any kernel's `uverbsN`.
pub const UVERBS_NAME: &str = "uverbs-rfx0";
const DEVICE_NAME: &str = "rfx0";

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
    path == UVERBS_NAME
        || path.strip_prefix("/dev/infiniband/") == Some(UVERBS_NAME)
        || within_device(path) == Some("")
}

/// What lies at `path`, or `None` if that is the kernel's business.
pub fn at(path: &str) -> Option<Result<Entry>> {
    if is_node(path) {
        Some(Ok(Entry::Node))
    } else if path.ends_with("/class/infiniband_verbs/abi_version") {
        // The same on every kernel, but missing from one without RDMA.
        Some(text("6"))
    } else {
        within_device(path)?.strip_prefix('/').map(device_attribute)
    }
}

/// What lies at `name` in our directory under `infiniband_verbs`.
pub fn in_uverbs(name: &str) -> Result<Entry> {
    match name {
        "ibdev" => text(DEVICE_NAME),
        // That of /dev/null, which libibverbs gets as the command device.
        "dev" => text("1:3"),
        _ => Err(ENOENT),
    }
}

fn within_device(path: &str) -> Option<&str> {
    path.split_once("/class/infiniband/")?.1.strip_prefix(DEVICE_NAME)
}

fn device_attribute(path: &str) -> Result<Entry> {
    let gid = |port: &Port, index: &str| {
        index.parse().ok().and_then(|index: usize| port.gids.get(index).copied()).ok_or(ENOENT)
    };
    match path.split('/').collect::<Vec<_>>()[..] {
        ["node_type"] => text("1: CA"),
        ["node_guid"] => text(in_groups(&device::port()?.guid)),
        ["board_id"] => text(board_id(&device::link().ok_or(ENOENT)?)),
        ["ports", "1", "pkeys", "0"] => text("0xffff"),
        ["ports", "1", "gids", index] => text(in_groups(&gid(&device::port()?, index)?.octets())),
        ["ports", "1", "gid_attrs", "types", index] => {
            gid(&device::port()?, index).and(text("RoCE v2"))
        }
        ["ports", "1", "gid_attrs", "ndevs", index] => {
            let port = device::port()?;
            gid(&port, index).and(text(port.interface))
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
