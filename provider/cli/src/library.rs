//! Where `librfx.so` is: installed beside the command, or carried inside it (see `build.rs`).

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, SealFlags, StatVfsMountFlags};

use crate::Failure;
use crate::launch::{SEPARATORS, own_path};

/// Empty unless `cargo install` built this command.
static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librfx.so"));

/// Who will load the library.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Users {
    /// This process's successor and descendants, which inherit its descriptors.
    Heirs,
    Anyone,
}

pub fn path(users: Users) -> Result<PathBuf, Failure> {
    if CARRIED.is_empty() {
        return installed();
    }
    // Shared directories such as /tmp will not do: once they are cleaned, anyone can take the name.
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let mut places = [cache, variable("XDG_RUNTIME_DIR")].into_iter().flatten();
    match places.find_map(|place| unpack(&place, CARRIED).ok()) {
        Some(path) => Ok(path),
        None if users == Users::Heirs => in_memory().map_err(|error| {
            format!("cannot keep librfx.so in memory: {error}; {NEEDS_DIRECTORY}").into()
        }),
        None => Err(format!("there is nowhere to unpack librfx.so; {NEEDS_DIRECTORY}").into()),
    }
}

const NEEDS_DIRECTORY: &str = "set XDG_CACHE_HOME to a directory that only this user can write to";

fn installed() -> Result<PathBuf, Failure> {
    let command = own_path()?;
    let beside = command.parent().unwrap_or(&command);
    let multiarch = format!("../lib/{}-linux-gnu", env::consts::ARCH);
    let places = [".", "../lib", &multiarch, "../lib64"].map(|place| beside.join(place));
    let mut files =
        places.iter().flat_map(|place| ["librfx.so.1", "librfx.so"].map(|name| place.join(name)));
    files.find_map(|file| file.canonicalize().ok()).ok_or_else(|| {
        format!(
            "librfx.so is neither in {beside:?} nor in ../lib; use `make install`, or `cargo \
             install` with `--features carry-library`"
        )
        .into()
    })
}

/// Leaves a copy under `place`, unless another user could replace it or nothing can be run there.
fn unpack(place: &Path, library: &[u8]) -> io::Result<PathBuf> {
    let me = rustix::process::geteuid().as_raw();
    let directory = place.join("rfx");
    // Before anything is made: under sudo, `place` may be in the home of whoever called.
    if directory.ancestors().zip(0..).any(|(at, up)| is_exposed(at, up).unwrap_or(false)) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    // Links may lead anywhere, and someone else may have made what was missing.
    let directory = directory.canonicalize()?;
    if directory.ancestors().zip(0..).any(|(at, up)| is_exposed(at, up).unwrap_or(true)) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let path = directory.join(concat!("librfx-", env!("CARRIED_HASH"), ".so"));
    if rustix::fs::statvfs(&directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC)
        || directory.metadata()?.uid() != me
        || path.as_os_str().as_encoded_bytes().iter().any(|byte| SEPARATORS.contains(byte))
    {
        return Err(io::ErrorKind::Unsupported.into());
    }
    if !fs::read(&path).is_ok_and(|found| found == library) {
        // Containers that share the directory can have the same process id.
        let fresh = path.with_extension(format!("{:016x}", fastrand::u64(..)));
        let mut file = File::options().write(true).create_new(true).mode(0o644).open(&fresh)?;
        let written = file.write_all(library).and_then(|()| fs::rename(&fresh, &path));
        written.inspect_err(|_| _ = fs::remove_file(&fresh))?;
    }
    Ok(path)
}

/// Whether another user could replace what is in `directory`, which is `up` levels above ours.
fn is_exposed(directory: &Path, up: usize) -> io::Result<bool> {
    let (found, me) = (directory.metadata()?, rustix::process::geteuid().as_raw());
    let sticky_above = found.mode() & 0o1000 != 0 && up > 1;
    Ok(![0, me].contains(&found.uid()) || found.mode() & 0o022 != 0 && !sticky_above)
}

/// A sealed file in memory, on a descriptor that stays open across `exec`.
fn in_memory() -> io::Result<PathBuf> {
    /// Clear of the numbers that shells and programs choose for themselves.
    const LOWEST: i32 = 200;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create("librfx.so", flags)?);
    file.write_all(CARRIED)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    let kept = rustix::io::fcntl_dupfd_cloexec(&file, LOWEST)?;
    rustix::io::fcntl_setfd(&kept, rustix::io::FdFlags::empty())?;
    Ok(format!("/proc/self/fd/{}", kept.into_raw_fd()).into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::thread;

    use super::*;

    fn in_scratch(test: impl FnOnce(&Path)) {
        let top = env::temp_dir().join(format!("rfx-library-{}", fastrand::u64(..)));
        DirBuilder::new().recursive(true).mode(0o700).create(top.join("outer/cache")).unwrap();
        test(&top.canonicalize().unwrap());
        fs::remove_dir_all(top).unwrap();
    }

    #[test]
    fn writers_with_one_process_id_each_get_the_whole_library() {
        let library = vec![7; 4 << 20];
        in_scratch(|top| {
            let write = || assert!(fs::read(unpack(top, &library).unwrap()).unwrap() == library);
            thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(write)));
            assert_eq!(fs::read_dir(top.join("rfx")).unwrap().count(), 1);
        });
    }

    #[test]
    fn a_link_is_judged_by_where_it_leads() {
        in_scratch(|top| {
            let link = top.join("link");
            symlink("outer/cache", &link).unwrap();
            assert!(unpack(&link, b"x").unwrap().starts_with(top.join("outer/cache")));
            fs::set_permissions(top.join("outer"), fs::Permissions::from_mode(0o777)).unwrap();
            assert_eq!(unpack(&link, b"x").unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        });
    }
}
