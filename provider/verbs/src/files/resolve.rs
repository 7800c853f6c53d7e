//! Where a path leads: to a node of the tree, or to the kernel.
//!
//! Every path of the process passes [`Start::of`], which takes no lock and allocates nothing. It makes
//! no system call unless a root's name is in the path, or the process has been in our directories.

use std::ffi::{CString, c_int};
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, CWD, statat};

use super::stand_in;
use super::tree::{Kind, Node, PARENTS, ROOTS, Tree};
use crate::attach::wanted;
use crate::boundary::{ENOENT, Errno, Result, ensure};

pub enum Found {
    Ours(Node),
    /// The path has left the tree again. This is where it leads, from `/`.
    Kernel(CString),
}

/// The rest of a path, from the point at which we take over.
pub struct Start<'a> {
    from: Origin,
    rest: &'a [u8],
}

enum Origin {
    Parent(&'static str),
    Node(u32),
}

impl<'a> Start<'a> {
    /// `None` if the path is the kernel's, unless `at` is a stand-in: see [`Self::within`].
    #[inline]
    pub fn of(at: c_int, path: &'a [u8]) -> Option<Self> {
        let is_relative = path.first().is_some_and(|&first| first != b'/');
        if is_relative
            && at == libc::AT_FDCWD
            && let Some(id) = stand_in::working_directory()
        {
            return Some(Self::within(id, path));
        }
        let mut offset = 0;
        for name in components(path) {
            if ROOTS.iter().any(|root| root.as_bytes() == name)
                && let Some(parent) = parent_at(at, &path[..offset])
            {
                return Some(Self { from: Origin::Parent(parent), rest: &path[offset..] });
            }
            offset += name.len() + 1;
        }
        None
    }

    pub fn within(id: u32, path: &'a [u8]) -> Self {
        Self { from: Origin::Node(id), rest: path }
    }

    /// `follow` says whether to go on through a link at the end.
    pub fn walk(self, tree: &Tree, follow: bool) -> Result<Found> {
        let mut here = match self.from {
            Origin::Parent(path) => path.to_owned(),
            Origin::Node(id) => tree.with_id(id).ok_or(ENOENT)?.path,
        };
        // The next is last. Our links make no loop.
        let mut ahead: Vec<_> = components(self.rest).rev().map(<[u8]>::to_vec).collect();
        while let Some(name) = ahead.pop() {
            let directory = tree.get(&here);
            ensure(directory.as_ref().is_none_or(Node::is_directory), Errno(libc::ENOTDIR))?;
            let next = match &name[..] {
                b"" | b"." => continue,
                b".." => here[..here.rfind('/').unwrap_or(0)].to_owned(),
                _ => format!("{here}/{}", String::from_utf8_lossy(&name)),
            };
            match tree.get(&next).map(|node| node.kind) {
                Some(Kind::Link(target)) if follow || !ahead.is_empty() => {
                    ahead.extend(components(target.as_bytes()).rev().map(<[u8]>::to_vec));
                }
                Some(_) => here = next,
                None if leads_to_a_root(&next) => here = next,
                None if directory.is_some_and(|it| matches!(it.kind, Kind::Directory)) => {
                    return Err(ENOENT);
                }
                None => {
                    ahead.extend([name, here.into_bytes()]);
                    ahead.reverse();
                    return kernel(ahead.join(&b'/'));
                }
            }
        }
        match tree.get(&here) {
            Some(node) => Ok(Found::Ours(node)),
            None => kernel((here + "/").into_bytes()),
        }
    }
}

fn kernel(path: Vec<u8>) -> Result<Found> {
    CString::new(path).map(Found::Kernel).map_err(|_| ENOENT)
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// Whether `path` is one of the [`PARENTS`], or above one. The empty path stands for `/`.
fn leads_to_a_root(path: &str) -> bool {
    let mut rests = PARENTS.iter().filter_map(|parent| parent.strip_prefix(path));
    rests.any(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether `path` ends as one of the [`PARENTS`] does.
pub fn is_named_like_a_parent(path: &[u8]) -> bool {
    let last = |path| components(path).rfind(|name| !matches!(*name, b"" | b"."));
    PARENTS.iter().any(|parent| last(parent.as_bytes()) == last(path))
}

/// Which of the [`PARENTS`] the directory `path` is, by whatever name, if this process has devices.
/// The empty path is `at` itself.
#[cold]
#[inline(never)]
pub fn parent_at(at: c_int, path: &[u8]) -> Option<&'static str> {
    /// rustix copies a longer path to the heap.
    const LONGEST: usize = 255;
    if !wanted() || path.len() > LONGEST {
        return None;
    }
    let plain = path.strip_suffix(b"/").unwrap_or(path);
    PARENTS.into_iter().find(|parent| parent.as_bytes() == plain).or_else(|| {
        // SAFETY: it is the caller's for this call, and the kernel refuses a bad one.
        let at = if at < 0 { CWD } else { unsafe { BorrowedFd::borrow_raw(at) } };
        let identity = |path: &[u8]| {
            statat(at, path, AtFlags::EMPTY_PATH).ok().map(|it| (it.st_dev, it.st_ino))
        };
        let found = identity(path)?;
        PARENTS.into_iter().find(|parent| identity(parent.as_bytes()) == Some(found))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_class(rest: &str, follow: bool) -> String {
        let start = Start { from: Origin::Parent("/sys/class"), rest: rest.as_bytes() };
        match start.walk(&Tree::current(), follow) {
            Ok(Found::Ours(node)) => node.path,
            Ok(Found::Kernel(path)) => format!("kernel {}", path.to_str().unwrap()),
            Err(Errno(errno)) => format!("errno {errno}"),
        }
    }

    #[test]
    fn paths_are_walked_as_the_kernel_walks_them() {
        let home = "/sys/devices/virtual/infiniband/rfx0";
        assert_eq!(from_class("infiniband/rfx0", false), "/sys/class/infiniband/rfx0");
        for (path, end) in [
            ("infiniband/rfx0/", home),
            ("infiniband//./rfx0/ports/..", home),
            ("infiniband/rfx0/../..", "kernel /sys/devices/virtual/"),
            ("infiniband/../../../..", "kernel /"),
            ("infiniband/../../../dev/infiniband", "/dev/infiniband"),
            ("infiniband/../net/lo", "kernel /sys/class/net/lo"),
            ("infiniband/rfx01/node_type", "kernel /sys/class/infiniband/rfx01/node_type"),
            ("infiniband/rfx0/hca_type", "errno 2"),
            ("infiniband/rfx0/node_type/", "errno 20"),
        ] {
            assert_eq!(from_class(path, false), end, "{path}");
        }
        assert_eq!(from_class("infiniband/rfx0", true), home);
    }
}
