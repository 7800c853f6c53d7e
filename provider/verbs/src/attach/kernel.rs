//! The kernel's own RDMA devices, which stay listed beside `rfx0`.

use std::sync::OnceLock;

use rfx_link::descriptors::read_file;

use crate::boundary::warn;
use crate::files::kernel_names;

/// Those that libibverbs can use, when this was first asked.
fn devices() -> &'static [String] {
    const CLASS: &str = "/sys/class/infiniband_verbs";
    static DEVICES: OnceLock<Vec<String>> = OnceLock::new();
    DEVICES.get().unwrap_or_else(|| {
        // Not within the lock, which a fork could leave taken.
        let nodes = kernel_names(CLASS).into_iter().filter(|name| name.starts_with("uverbs"));
        let found = nodes.filter_map(|node| read(format!("{CLASS}/{node}/ibdev"))).collect();
        DEVICES.get_or_init(|| found)
    })
}

pub fn has_kernel_devices() -> bool {
    !devices().is_empty()
}

/// Names each kernel device that expects the RoCE traffic of `interface` too.
pub fn warn_of_rivals(interface: &str) {
    for device in devices() {
        let served = read(format!("/sys/class/infiniband/{device}/ports/1/gid_attrs/ndevs/0"));
        if served.is_some_and(|name| name == interface) {
            warn(format_args!(
                "kernel device {device} also serves {interface}, and only one of the two can \
                 receive; remove it, or choose another interface with --iface"
            ));
        }
    }
}

fn read(file: String) -> Option<String> {
    Some(read_file(file).ok()?.trim_end().to_owned())
}
