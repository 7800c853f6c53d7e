//! The entries of a directory to which we add: the kernel's, and ours.

use std::mem::zeroed;

use libc::dirent64;
use rfx_link::descriptors::briefly;
use rustix::fs::{Dir, Mode, OFlags};

use super::status::inode;
use super::tree::Tree;

/// A name, its inode number, and its type as in a mode.
type Entry = (Vec<u8>, u64, libc::mode_t);

pub fn entries(directory: &str) -> Vec<dirent64> {
    let tree = Tree::current();
    let own = tree.get(directory).map_or(1, |node| inode(&node));
    let mut all = vec![(".".into(), own, libc::S_IFDIR), ("..".into(), 1, libc::S_IFDIR)];
    // Programs default to the first device.
    all.extend(
        tree.children(directory).map(|node| (node.name().into(), inode(&node), node.mode())),
    );
    let mut theirs = of_kernel(directory);
    theirs.retain(|(name, ..)| all.iter().all(|(ours, ..)| ours != name));
    all.into_iter().chain(theirs).zip(1..).map(|(entry, next)| dirent(entry, next)).collect()
}

/// What a program without rfx would find in `directory`.
pub fn kernel_names(directory: &str) -> Vec<String> {
    let names =
        of_kernel(directory).into_iter().filter_map(|(name, ..)| String::from_utf8(name).ok());
    names.filter(|name| !name.starts_with('.')).collect()
}

/// By system calls of our own, since the C library's lead back here.
fn of_kernel(directory: &str) -> Vec<Entry> {
    briefly(|| {
        let opened =
            rustix::fs::open(directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let entries = opened.and_then(Dir::new).into_iter().flatten().map_while(Result::ok);
        entries
            .map(|it| (it.file_name().to_bytes().into(), it.ino(), it.file_type().as_raw_mode()))
            .collect()
    })
}

fn dirent((name, inode, mode): Entry, next: i64) -> dirent64 {
    // SAFETY: it is made of integers.
    let mut entry: dirent64 = unsafe { zeroed() };
    (entry.d_ino, entry.d_off, entry.d_reclen) = (inode, next, size_of::<dirent64>() as u16);
    // The `DT_` codes are the type bits of a mode.
    entry.d_type = if mode == libc::S_IFMT { libc::DT_UNKNOWN } else { (mode >> 12) as u8 };
    entry.d_name.iter_mut().zip(name).for_each(|(to, from)| *to = from as _);
    entry
}
