//! The checks of the kernel and of rdma-core.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::process::Command;

use super::Level::{Fail, Warn};
use super::{Finding, fine};
use crate::library::Users;
use crate::{Failure, launch, output};

fn kernel_release() -> String {
    // SAFETY: all zeros is a valid `utsname`, and `uname` leaves its strings terminated.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    }
}

pub fn kernel() -> Finding {
    let found = format!("Linux {} on {}", kernel_release(), std::env::consts::ARCH);
    if rfx_link::kernel_is_at_least(5, 14) {
        fine(found)
    } else {
        Fail.found(found + " cannot fault in registered memory", "use Linux 5.14 or later")
    }
}

pub fn in_user_namespace() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map");
    map.is_ok_and(|map| map.split_whitespace().ne(["0", "0", "4294967295"]))
}

/// Has libibverbs list its devices under rfx, as a program's would. That opens none of them.
pub fn rdma_core(interface: &str) -> Finding {
    let probe = || -> Result<_, Failure> {
        let mut command = Command::new(launch::own_path()?);
        command.args(["doctor", "--list-devices"]).env("RFX_IFACE", interface);
        Ok(command.env("LD_PRELOAD", launch::preload(Users::Heirs)?).output()?)
    };
    let output = match probe() {
        Ok(output) => output,
        Err(failure) => return Fail.explained(failure.message()),
    };
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let mut lines = stdout.lines();
    let release = lines.next().unwrap_or("libibverbs");
    let listed = lines.any(|device| device == "rfx0");
    match (listed, stderr.lines().find_map(|line| line.strip_prefix("rfx: "))) {
        (true, None) => fine(format!("{release} lists rfx0")),
        (true, Some(complaint)) => Warn.explained(complaint),
        (false, Some(complaint)) => Fail.explained(complaint),
        (false, None) => Fail.found(
            format!("{release} does not list rfx0 ({}): {}", output.status, stderr.trim()),
            "take any setcap or setuid off `rfx`",
        ),
    }
}

/// Prints the release of rdma-core, then the name of each device.
pub fn list_devices() -> Result<(), Failure> {
    type List = unsafe extern "C" fn(&mut c_int) -> *const *mut c_void;
    type Name = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    const MISSING: &str =
        "cannot load libibverbs.so.1; install rdma-core (apt install libibverbs1)";

    // SAFETY: these are the functions' signatures, and the list has `count` devices.
    let names: Vec<_> = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let symbol = |name: &CStr| {
            let address = (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr()));
            address.filter(|address| !address.is_null()).ok_or(MISSING)
        };
        let list = std::mem::transmute::<*mut c_void, List>(symbol(c"ibv_get_device_list")?);
        let name = std::mem::transmute::<*mut c_void, Name>(symbol(c"ibv_get_device_name")?);
        let mut count = 0;
        let devices = list(&mut count);
        (0..count as usize).map(|index| CStr::from_ptr(name(*devices.add(index)))).collect()
    };
    // The file's name ends in the release: libibverbs.so.1.14.44.0.
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let release =
        maps.lines().find_map(|line| line.split_once("/libibverbs.so.1.")?.1.split_once('.'));
    output::print(|out| {
        writeln!(out, "release {}", release.map_or("unknown", |(_, release)| release))?;
        names.iter().try_for_each(|name| writeln!(out, "{}", name.to_string_lossy()))
    })
}
