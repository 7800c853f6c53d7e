//! Makes a stock libibverbs find `rfx0` and its siblings, which no kernel knows about.
//!
//! Every listing of devices starts by opening an RDMA netlink socket. This library therefore
//! replaces `socket` for the whole process, which catches that moment however late libibverbs is
//! loaded. There we register the driver and redirect libibverbs' own file calls, then refuse the
//! socket so that it lists devices from sysfs, where it now sees `rfx0` beside the kernel's.

mod clients;
mod hooks;
mod imports;
mod kernel;
mod library;
mod release;
mod sysfs;

use std::ffi::c_int;
use std::sync::OnceLock;

pub use kernel::{has_kernel_devices, warn_of_rivals};
pub use library::Library;
pub use sysfs::number_of_uverbs;

use crate::boundary::{Errno, guard, warn};
use crate::interpose::{missing, next};
use library::Handle;

/// `None` inside if libibverbs was found, but cannot be served.
static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();

/// The libibverbs that calls the driver.
pub fn library() -> &'static Library {
    LIBRARY.wait().as_ref().expect("only a supported libibverbs is given the driver")
}

#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        let refusal = || {
            if !attached() {
                return Ok(());
            }
            clients::redirect();
            Err(Errno(libc::EPROTONOSUPPORT))
        };
        if guard(refusal).is_err() {
            return -1;
        }
    }
    let next = next!(c"socket" as extern "C" fn(c_int, c_int, c_int) -> c_int);
    next.get().map_or_else(missing, |next| next(domain, kind, protocol))
}

fn attached() -> bool {
    if let Some(library) = LIBRARY.get() {
        return library.is_some();
    }
    let Some(handle) = wanted().then(Handle::find).flatten() else { return false };
    LIBRARY.get_or_init(|| attach(&handle).map_err(warn).ok()).is_some()
}

/// A program that merely links with -lrfx gets no device, and neither does one that has more
/// privilege than whoever set its environment.
fn wanted() -> bool {
    // SAFETY: takes no pointers.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    !privileged && std::env::var_os("RFX_IFACE").is_some()
}

fn attach(handle: &Handle) -> Result<Library, String> {
    let library = handle.resolve()?;
    let image =
        handle.image(c"verbs_set_ops").ok_or("libibverbs is not among the loaded objects")?;
    // SAFETY: each hook has the signature of the libc function that it is listed for.
    unsafe { image.rebind(hooks::replacement) }.map_err(|error| {
        format!("cannot redirect libibverbs' calls: {error}; allow this process to use mprotect")
    })?;
    // SAFETY: the table has the layout of every supported release.
    unsafe { (library.register_driver)(&crate::driver::OPERATIONS) };
    Ok(library)
}
