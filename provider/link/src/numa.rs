//! Keeps packet memory and the background thread near the NIC, on a machine with several nodes.
//!
//! All of it is advice: what the kernel does not tell or refuses is left as it was.

use std::ffi::c_ulong;
use std::path::Path;
use std::ptr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Interface;
use crate::descriptors::read_file;

/// The fewest cores to confine the thread to. With fewer, it would have to share a core with a program that spins.
const MIN_CORES: u32 = 2;
const MAX_NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

/// The NUMA node that a NIC is attached to.
#[derive(Clone, Debug)]
pub struct Node {
    number: usize,
    cores: CpuSet,
}

impl Node {
    pub(crate) fn of(interface: &Interface) -> Option<Self> {
        let device = interface.device().ok()?;
        Self::find(Path::new("/sys"), &device.name, device.mac?)
    }

    fn find(sysfs: &Path, interface: &str, mac: [u8; 6]) -> Option<Self> {
        let read = |path: String| Some(read_file(sysfs.join(path)).ok()?.trim().to_owned());
        let of_interface = |file| read(format!("class/net/{interface}/{file}"));
        // sysfs shows the namespace that mounted it, where the name may be another interface's.
        if of_interface("address")? != mac.map(|byte| format!("{byte:02x}")).join(":") {
            return None;
        }
        // A virtio device hangs below its PCI device. Without a node, the number is -1.
        let number =
            of_interface("device/numa_node").or_else(|| of_interface("device/../numa_node"));
        let number = number?.parse().ok().filter(|&number| number < MAX_NODES)?;
        let cores = parse_list(&read(format!("devices/system/node/node{number}/cpulist"))?);
        Some(Self { number, cores })
    }

    /// Has the memory that `allocate` touches come from this node, unless the program has a memory
    /// policy of its own.
    pub(crate) fn prefer<T>(&self, allocate: impl FnOnce() -> T) -> T {
        if policy() != Some(libc::MPOL_DEFAULT) {
            return allocate();
        }
        let mut nodes = [0; MAX_NODES / WORD];
        nodes[self.number / WORD] = 1 << (self.number % WORD);
        set_policy(libc::MPOL_PREFERRED, &nodes);
        let result = allocate();
        set_policy(libc::MPOL_DEFAULT, &[0; _]);
        result
    }

    /// Keeps the calling thread on those of its cores that are on this node.
    pub fn attract_thread(&self) {
        if let Some(near) = sched_getaffinity(None).ok().and_then(|allowed| self.among(&allowed)) {
            let _ = sched_setaffinity(None, &near);
        }
    }

    fn among(&self, allowed: &CpuSet) -> Option<CpuSet> {
        let both = |&core: &usize| allowed.is_set(core) && self.cores.is_set(core);
        let near = set_of((0..CpuSet::MAX_CPU).filter(both));
        (MIN_CORES..allowed.count()).contains(&near.count()).then_some(near)
    }
}

/// Reads a list such as `0-3,8`.
fn parse_list(list: &str) -> CpuSet {
    let ranges = list.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    });
    set_of(ranges.flatten())
}

fn set_of(cores: impl Iterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    cores.for_each(|core| set.set(core));
    set
}

/// The calling thread's memory policy.
fn policy() -> Option<i32> {
    let (mut mode, none) = (0, ptr::null_mut::<c_ulong>());
    // SAFETY: `mode` is writable, and the call is given no mask or address.
    let result = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, none, 0usize, none, 0usize)
    };
    (result == 0).then_some(mode)
}

fn set_policy(mode: i32, nodes: &[c_ulong; MAX_NODES / WORD]) {
    // SAFETY: the kernel reads one bit fewer than it is told, and `nodes` has that many.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, nodes.as_ptr(), MAX_NODES + 1) };
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xab];

    #[test]
    fn the_node_is_that_of_this_very_interface() {
        let sysfs = std::env::temp_dir().join(format!("rfx-numa-{}", std::process::id()));
        let write = |path: &str, text: &str| {
            fs::create_dir_all(sysfs.join(path).parent().unwrap()).unwrap();
            fs::write(sysfs.join(path), format!("{text}\n")).unwrap();
        };
        let found = |mac| Node::find(&sysfs, "eth0", mac).map(|node| (node.number, node.cores));
        write("class/net/eth0/address", "02:00:00:00:00:ab");
        write("devices/system/node/node1/cpulist", "4-6,9");
        assert_eq!(found(MAC), None, "a virtual interface");
        write("class/net/eth0/device/numa_node", "-1");
        assert_eq!(found(MAC), None);
        write("class/net/eth0/device/numa_node", "1");
        assert_eq!(found(MAC), Some((1, set_of([4, 5, 6, 9].into_iter()))));
        assert_eq!(found([2; 6]), None, "a namesake in another namespace");
        fs::remove_dir_all(sysfs).unwrap();
    }

    #[test]
    fn the_thread_never_leaves_the_cores_that_it_was_given() {
        let node = Node { number: 1, cores: parse_list("4-7") };
        let chosen = |allowed| node.among(&parse_list(allowed));
        assert_eq!(chosen("0-7"), Some(parse_list("4-7")));
        assert_eq!(chosen("2-5"), Some(parse_list("4,5")));
        assert_eq!([chosen("0-3"), chosen("0-4"), chosen("5-6")], [None; 3]);
    }

    #[test]
    fn the_memory_policy_is_borrowed_only_if_the_program_has_none() {
        let node = Node { number: 0, cores: CpuSet::new() };
        // Without NUMA, or under a container's seccomp filter, there is no policy throughout.
        let expected = |mode| policy().map(|_| mode);
        set_policy(libc::MPOL_DEFAULT, &[0; _]);
        assert_eq!(node.prefer(policy), expected(libc::MPOL_PREFERRED));
        assert_eq!(policy(), expected(libc::MPOL_DEFAULT));
        set_policy(libc::MPOL_LOCAL, &[0; _]);
        assert_eq!([node.prefer(policy), policy()], [expected(libc::MPOL_LOCAL); 2]);
    }
}
