//! What `stat` and `statx` say of a node.

use std::mem::zeroed;

use super::NULL_DEVICE;
use super::tree::{Kind, Node};

/// The size that sysfs gives every attribute.
const PAGE: i64 = 4096;

pub fn stat(node: &Node) -> libc::stat {
    // SAFETY: it is made of integers.
    let mut status: libc::stat = unsafe { zeroed() };
    // The node seems part of the file system around it, and as old. libibverbs takes a device whose
    // time has changed for a new one.
    if let Ok(top) = rustix::fs::stat(&node.path[.."/sys".len()]) {
        status.st_dev = top.st_dev;
    }
    if let Ok(sysfs) = rustix::fs::stat(c"/sys") {
        (status.st_atime, status.st_mtime, status.st_ctime) = [sysfs.st_mtime as _; 3].into();
    }
    status.st_ino = inode(node);
    (status.st_mode, status.st_nlink, status.st_blksize) = (node.mode(), 1, PAGE as _);
    match &node.kind {
        // Without blocks, `cp` would take what lies beyond the text for a hole, and copy zeros.
        Kind::Attribute(_) => (status.st_size, status.st_blocks) = (PAGE, PAGE / 512),
        Kind::Link(target) => status.st_size = target.len() as _,
        Kind::Verbs | Kind::ConnectionManager => status.st_rdev = NULL_DEVICE,
        Kind::Directory | Kind::Root => {}
    }
    status
}

/// Above the numbers that sysfs and `/dev` give.
pub fn inode(node: &Node) -> u64 {
    1 << 31 | u64::from(node.id())
}

pub fn statx(node: &Node) -> libc::statx {
    let plain = stat(node);
    // SAFETY: it is made of integers.
    let mut status: libc::statx = unsafe { zeroed() };
    status.stx_mask = libc::STATX_BASIC_STATS;
    (status.stx_ino, status.stx_mode, status.stx_nlink) = (plain.st_ino, plain.st_mode as _, 1);
    (status.stx_size, status.stx_blocks) = (plain.st_size as _, plain.st_blocks as _);
    status.stx_blksize = PAGE as _;
    for time in [&mut status.stx_atime, &mut status.stx_mtime, &mut status.stx_ctime] {
        time.tv_sec = plain.st_mtime;
    }
    let parts = |device| (libc::major(device), libc::minor(device));
    (status.stx_dev_major, status.stx_dev_minor) = parts(plain.st_dev);
    (status.stx_rdev_major, status.stx_rdev_minor) = parts(plain.st_rdev);
    status
}
