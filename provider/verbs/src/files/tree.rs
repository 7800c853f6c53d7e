//! The names that we add to the file system. They are laid out as a kernel lays out those of rxe.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rfx_link::PerProcess;
use rfx_rnic::Config;
use rustix::fs::Access;

use super::attributes::{self, Attribute};
use super::{device_name, uverbs_name};
use crate::device;

/// The kernel's directories in which the tree has its roots.
pub const PARENTS: [&str; 3] = ["/sys/class", "/sys/devices/virtual", "/dev"];
/// What the roots are called.
pub const ROOTS: [&str; 2] = ["infiniband", "infiniband_verbs"];
const CM: &str = "/dev/infiniband/rdma_cm";

#[derive(Clone)]
pub enum Kind {
    Directory,
    /// A directory that holds the kernel's entries too, if the kernel has one of that name.
    Root,
    Link(String),
    Attribute(Attribute),
    /// The command node of a device.
    Verbs,
    /// librdmacm's own calls to open it do not come here.
    ConnectionManager,
}

#[derive(Clone)]
pub struct Node {
    /// Absolute, and through no link.
    pub path: String,
    pub kind: Kind,
}

impl Node {
    /// The inode number: the same in every process, and small enough for any file system's clock.
    pub fn id(&self) -> u32 {
        id_of(&self.path)
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory | Kind::Root)
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The type and the permissions.
    pub fn mode(&self) -> libc::mode_t {
        match self.kind {
            Kind::Directory | Kind::Root => libc::S_IFDIR | 0o755,
            Kind::Link(_) => libc::S_IFLNK | 0o777,
            Kind::Attribute(_) => libc::S_IFREG | 0o444,
            Kind::Verbs | Kind::ConnectionManager => libc::S_IFCHR | 0o666,
        }
    }
}

/// FNV-1a, since the standard library's hash may differ between releases.
fn id_of(path: &str) -> u32 {
    path.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
        >> 1
}

#[derive(Default)]
pub struct Tree(BTreeMap<String, Kind>);

impl Tree {
    /// The tree of the devices that the environment names now.
    pub fn current() -> Arc<Self> {
        /// The last one and what it was made from. libibverbs opens a file for each GID that it reads.
        type Last = Option<((Vec<String>, bool), Arc<Tree>)>;
        static LAST: PerProcess<Mutex<Last>> = PerProcess::new();

        let mut interfaces = Config::interfaces_from_env().unwrap_or_default();
        interfaces.resize(device::count(), String::new());
        let key = (interfaces, rustix::fs::access(CM, Access::EXISTS).is_ok());
        let make = || Arc::new(Self::of(&key.0, key.1));
        // A signal handler may have interrupted the lock's holder.
        let Ok(mut last) = LAST.get().try_lock() else { return make() };
        last.take_if(|(made_from, _)| *made_from != key);
        last.get_or_insert_with(|| (key.clone(), make())).1.clone()
    }

    fn of(interfaces: &[String], kernel_has_cm: bool) -> Self {
        let mut tree = Self::default();
        for root in ROOTS {
            tree.0.insert(format!("/sys/class/{root}"), Kind::Root);
            tree.0.insert(format!("/sys/devices/virtual/{root}"), Kind::Root);
        }
        tree.0.insert("/dev/infiniband".into(), Kind::Root);
        // The same on every kernel, but missing from one without RDMA.
        let abi = Kind::Attribute(Attribute::Constant("6"));
        tree.add("/sys/class/infiniband_verbs/abi_version".into(), abi);
        if !kernel_has_cm {
            tree.add(CM.into(), Kind::ConnectionManager);
        }
        interfaces.iter().enumerate().for_each(|(number, name)| tree.add_device(number, name));
        tree
    }

    fn add_device(&mut self, number: usize, interface: &str) {
        let (name, uverbs) = (device_name(number), uverbs_name(number));
        self.add(format!("/dev/infiniband/{uverbs}"), Kind::Verbs);
        let device = format!("/sys/devices/virtual/infiniband/{name}");
        for (class, name, files) in [
            ("infiniband", name, attributes::of_device(number)),
            ("infiniband_verbs", uverbs, attributes::of_uverbs(number)),
        ] {
            let home = format!("/sys/devices/virtual/{class}/{name}");
            for (file, attribute) in files {
                self.add(format!("{home}/{file}"), Kind::Attribute(attribute));
            }
            self.link(format!("/sys/class/{class}/{name}"), &home);
            self.link(format!("{home}/subsystem"), &format!("/sys/class/{class}"));
            // `device` is not the NIC's own directory, or libibverbs would try the NIC's provider.
            self.link(format!("{device}/device/{class}/{name}"), &home);
        }
        if !interface.is_empty() && !interface.contains('/') {
            let link = format!("{device}/device/net/{interface}");
            self.link(link, &format!("/sys/class/net/{interface}"));
        }
    }

    /// Links within sysfs are relative.
    fn link(&mut self, path: String, target: &str) {
        let up = "../".repeat(path.matches('/').count() - 2);
        self.add(path, Kind::Link(up + target.trim_start_matches("/sys/")));
    }

    /// Adds the directories between a root and `path` too.
    fn add(&mut self, path: String, kind: Kind) {
        if let Some((parent, _)) = path.rsplit_once('/')
            && !self.0.contains_key(parent)
        {
            self.add(parent.into(), Kind::Directory);
        }
        self.0.insert(path, kind);
    }

    pub fn get(&self, path: &str) -> Option<Node> {
        self.0.get_key_value(path).map(node)
    }

    pub fn with_id(&self, id: u32) -> Option<Node> {
        self.0.iter().find(|(path, _)| id_of(path) == id).map(node)
    }

    pub fn children(&self, directory: &str) -> impl Iterator<Item = Node> {
        let is_child = move |path: &str| path.rsplit_once('/').is_some_and(|it| it.0 == directory);
        self.0.iter().filter(move |(path, _)| is_child(path)).map(node)
    }
}

fn node((path, kind): (&String, &Kind)) -> Node {
    Node { path: path.clone(), kind: kind.clone() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_nodes_have_one_id() {
        let tree =
            Tree::of(&(0..32).map(|number| format!("eth{number}")).collect::<Vec<_>>(), false);
        let ids: BTreeSet<_> = tree.0.keys().map(|path| id_of(path)).collect();
        assert_eq!(ids.len(), tree.0.len());
    }
}
