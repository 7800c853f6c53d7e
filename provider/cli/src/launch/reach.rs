//! Tells whether the dynamic loader will put `librfx.so` into a program.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, StatVfsMountFlags, access, getxattr, statvfs};
use rustix::process::{getgid, getuid};

/// How many scripts the kernel goes through to find an interpreter.
const SCRIPTS: usize = 4;

/// The line that says why `program` will have no device. What cannot be told is left for `exec`.
pub fn obstacle(program: &OsStr) -> Option<String> {
    let mut path = find(program)?;
    for _ in 0..SCRIPTS {
        let Some(interpreter) = interpreter_of(&path) else { break };
        path = interpreter;
    }
    let (what, remedy) = privilege(&path).or_else(|| format(&path))?;
    Some(format!("{path:?} {what}, so rfx cannot give it the device; {remedy}"))
}

/// As `execvp` does.
fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(|path: &PathBuf| path.is_file());
    }
    let list = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut candidates = env::split_paths(&list).map(|directory| directory.join(program));
    candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

fn read(path: &Path, offset: u64, len: usize) -> Option<Vec<u8>> {
    // Opening a pipe would wait.
    let (file, mut bytes) = (path.is_file().then(|| File::open(path).ok())??, vec![0; len]);
    let len = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(len);
    Some(bytes)
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let start = read(script, 0, 256)?;
    let name =
        start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

type Obstacle = (&'static str, &'static str);

/// The loader ignores `LD_PRELOAD` in a program that gains privilege as it starts.
fn privilege(path: &Path) -> Option<Obstacle> {
    let found = path.metadata().ok()?;
    if statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let may_change_user = !rustix::thread::no_new_privs().unwrap_or(false);
    let has = |bits| may_change_user && found.mode() & bits == bits;
    let remedy = "run `rfx run` with that privilege, on a copy that lacks it";
    if has(libc::S_ISUID) && found.uid() != getuid().as_raw() {
        Some(("is setuid", remedy))
    } else if has(libc::S_ISGID | libc::S_IXGRP) && found.gid() != getgid().as_raw() {
        Some(("is setgid", remedy))
    } else {
        let has_capabilities = getxattr(path, "security.capability", &mut [0u8; 64][..]).is_ok();
        (has_capabilities && !getuid().is_root()).then_some(("has file capabilities", remedy))
    }
}

fn format(path: &Path) -> Option<Obstacle> {
    const PT_INTERP: u32 = 3;
    // The magic number, the word size, the byte order and the machine.
    let kind = |header: &[u8]| Some([header.get(..6)?, header.get(18..20)?].concat());
    let header = read(path, 0, 64).filter(|header| header.starts_with(b"\x7fELF"))?;
    if kind(&header)? != kind(&read("/proc/self/exe".as_ref(), 0, 64)?)? {
        return Some(("is for another architecture", "build it for this one"));
    }
    let number =
        |bytes: &[u8], at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let count = u16::from_ne_bytes(*header.get(56..)?.first_chunk()?);
    let segments = read(path, number(&header, 32)?, usize::from(count) * 56)?;
    let Some(segment) = segments.chunks(56).find(|it| it.starts_with(&PT_INTERP.to_ne_bytes()))
    else {
        // The loader has no loader either.
        let name = path.canonicalize().ok()?.file_name()?.to_owned();
        return (!name.as_bytes().starts_with(b"ld-"))
            .then_some(("is linked statically", "link it dynamically"));
    };
    let loader = read(path, number(segment, 8)?, number(segment, 32)?.min(4096) as usize)?;
    let is_musl = String::from_utf8_lossy(&loader).contains("ld-musl") && cfg!(target_env = "gnu");
    is_musl.then_some(("uses musl", "build it with glibc"))
}
