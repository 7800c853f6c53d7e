//! Libraries above libibverbs that look for the device's files themselves.
//!
//! Each lists the devices before it does so, and may be loaded long after libibverbs.

use std::ffi::CStr;
use std::sync::Once;

use super::hooks;
use super::library::Handle;
use crate::boundary::warn;

struct Client {
    soname: &'static CStr,
    /// Any symbol that it defines.
    export: &'static CStr,
    replacement: fn(&[u8]) -> Option<*const ()>,
    redirected: Once,
}

static CLIENTS: [Client; 3] = [
    Client::new(c"librdmacm.so.1", c"rdma_create_id", crate::cm::hooks::replacement),
    // UCX skips a device that has no node in `/dev`,
    Client::new(c"libuct_ib.so.0", c"uct_ib_iface_query", hooks::reading_replacement),
    // and takes a GID for RoCE v1 unless sysfs says otherwise.
    Client::new(c"libucs.so.0", c"ucs_status_string", hooks::reading_replacement),
];

/// Redirects the file calls of those that have been loaded since the last time.
pub fn redirect() {
    CLIENTS.iter().for_each(Client::redirect);
}

impl Client {
    const fn new(
        soname: &'static CStr,
        export: &'static CStr,
        replacement: fn(&[u8]) -> Option<*const ()>,
    ) -> Self {
        Self { soname, export, replacement, redirected: Once::new() }
    }

    fn redirect(&self) {
        let library = Handle::named(self.soname);
        let Some(image) = library.and_then(|library| library.image(self.export)) else { return };
        self.redirected.call_once(|| {
            // SAFETY: each hook has the signature of the libc function that it is listed for.
            if let Err(error) = unsafe { image.rebind(self.replacement) } {
                warn(format_args!("cannot redirect the calls of {:?}: {error}", self.soname));
            }
        });
    }
}
