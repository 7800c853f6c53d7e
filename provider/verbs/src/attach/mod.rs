//! Gives each copy of libibverbs in the process our driver, and each librdmacm our channel.
//!
//! libibverbs finds the devices as any program does, in `netlink` or in `files`. Those call
//! [`adopt_libraries`] as a listing starts, which catches a copy however late it is loaded.

mod hooks;
mod imports;
mod kernel;
mod library;
mod release;

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

pub use imports::any_caller_predates;
pub use kernel::{has_kernel_devices, warn_of_rivals};
pub use library::Library;
use rfx_link::between_forks;

use crate::abi::driver::{verbs_device, verbs_device_ops};
use crate::abi::verbs::ibv_device;
use crate::boundary::warn;
use imports::Image;
use library::Handle;

/// What one copy of libibverbs is given. Each device that it makes points here.
#[repr(C)]
struct Driver {
    operations: verbs_device_ops,
    library: Library,
}

/// The address of each library that has been dealt with, and the driver if it was given one.
type Adopted = Vec<(usize, Option<&'static Driver>)>;

/// Only locked between forks, so a child finds it whole and free.
fn adopted<T>(work: impl FnOnce(&mut Adopted) -> T) -> T {
    static ADOPTED: Mutex<Adopted> = Mutex::new(Vec::new());
    between_forks(|| work(&mut ADOPTED.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Whether a libibverbs has been found, supported or not.
static HAS_VERBS: AtomicBool = AtomicBool::new(false);

/// The libibverbs that made `device`.
///
/// # Safety
///
/// The device is live, and ours.
pub unsafe fn library_of(device: *mut ibv_device) -> &'static Library {
    // SAFETY: libibverbs has stored the operations that we gave it, which start a `Driver`.
    unsafe { &(*(*device.cast::<verbs_device>()).ops.cast::<Driver>()).library }
}

/// A program that merely links with -lrfx gets no device, and neither does one that has more
/// privilege than whoever set its environment. This takes no lock and allocates nothing.
pub fn wanted() -> bool {
    // SAFETY: the name is a C string, and its value is not read.
    unsafe {
        libc::getauxval(libc::AT_SECURE) == 0 && !libc::getenv(c"RFX_IFACE".as_ptr()).is_null()
    }
}

/// Deals with the libraries that have been loaded since the last time. They are known by the
/// versions of their symbols, since a Python wheel renames those that it bundles.
pub fn adopt_libraries() {
    // The loader's lock is never taken under ours: a constructor that lists devices holds it.
    for (handle, image) in strangers(c"IBVERBS_1.1") {
        HAS_VERBS.store(true, Relaxed);
        let library = handle.resolve();
        once(&image, || register(library?, &image).map(Some));
    }
    for (_, image) in strangers(c"RDMACM_1.0") {
        once(&image, || {
            // SAFETY: each hook has the signature of the libc function that it is listed for.
            unsafe { redirect(&image, "librdmacm", crate::cm::hooks::replacement) }.and(Ok(None))
        });
    }
}

/// For when libibverbs is known to be at work.
pub fn warn_unless_adopted() {
    if !HAS_VERBS.swap(true, Relaxed) {
        warn(
            "this program has libibverbs linked into it, and so gets no device; link it with the shared library",
        );
    }
}

/// The loaded libraries that define `version` and have not been adopted.
fn strangers(version: &CStr) -> impl Iterator<Item = (Handle, Image)> {
    let is_new = |address| adopted(|all| all.iter().all(|&(known, _)| known != address));
    imports::defining(version).into_iter().filter(move |(_, address)| is_new(*address)).filter_map(
        |(name, _)| {
            let handle = Handle::named(&name)?;
            let image = handle.image()?;
            Some((handle, image))
        },
    )
}

/// Another thread may have come across the same library.
fn once(image: &Image, adopt: impl FnOnce() -> Result<Option<&'static Driver>, String>) {
    adopted(|all| {
        if all.iter().all(|&(known, _)| known != image.address()) {
            all.push((image.address(), adopt().map_err(warn).unwrap_or_default()));
        }
    });
}

fn register(library: Library, image: &Image) -> Result<&'static Driver, String> {
    // SAFETY: each hook has the signature of the libc function that it is listed for.
    unsafe { redirect(image, "libibverbs", hooks::replacement) }?;
    let operations = verbs_device_ops { ..crate::driver::OPERATIONS };
    let driver: &Driver = Box::leak(Box::new(Driver { operations, library }));
    // SAFETY: the table has the layout of every supported release.
    unsafe { (driver.library.register_driver)(std::ptr::from_ref(driver).cast()) };
    Ok(driver)
}

/// # Safety
///
/// As for [`Image::rebind`].
unsafe fn redirect(
    image: &Image,
    name: &str,
    replacement: fn(&[u8]) -> Option<*const ()>,
) -> Result<(), String> {
    // SAFETY: the caller's promise.
    unsafe { image.rebind(replacement) }.map_err(|error| {
        format!("cannot redirect the calls of {name}: {error}; allow this process to use mprotect")
    })
}
