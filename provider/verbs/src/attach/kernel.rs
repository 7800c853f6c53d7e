//! The kernel's own RDMA devices, which stay listed beside `rfx0`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rfx_link::descriptors::{briefly, read_file};

use crate::boundary::warn;

/// Their directories under `class/infiniband`, when devices were first listed.
static DEVICES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Notes the devices in the sysfs at `root`, and names those that the program will not get.
pub fn survey(root: &str) {
    DEVICES.get_or_init(|| {
        let class = Path::new(root).join("class");
        let uverbs: Vec<_> = briefly(|| {
            let entries = fs::read_dir(class.join("infiniband_verbs")).into_iter().flatten();
            entries.flatten().map(|entry| entry.path()).collect()
        });
        let names = uverbs.iter().filter_map(|path| read(&path.join("ibdev")));
        let devices: Vec<_> = names.map(|name| class.join("infiniband").join(name)).collect();
        for device in devices.iter().filter(|device| needs_netlink(device)) {
            warn(format_args!(
                "kernel device {} is hidden, because libibverbs finds its driver only through \
                 netlink; to use it, run the program without rfx",
                name(device)
            ));
        }
        devices
    });
}

pub fn has_kernel_devices() -> bool {
    DEVICES.get().is_some_and(|devices| !devices.is_empty())
}

/// Names each kernel device that expects the RoCE traffic of `interface` too.
pub fn warn_of_rivals(interface: &str) {
    for device in DEVICES.get().into_iter().flatten() {
        if read(&device.join("ports/1/gid_attrs/ndevs/0")).is_some_and(|name| name == interface) {
            warn(format_args!(
                "kernel device {} also serves {interface}, and only one of the two can receive; \
                 remove it, or choose another interface with --iface",
                name(device)
            ));
        }
    }
}

/// Without netlink, a provider knows its hardware by the bus alias, and rxe by its name alone.
fn needs_netlink(device: &Path) -> bool {
    let software = device.join("parent").exists() || !device.join("device/modalias").exists();
    if software {
        return !name(device).starts_with("rxe");
    }
    let driver = fs::read_link(device.join("device/driver")).unwrap_or_default();
    ["mana", "ionic"].iter().any(|name| driver.ends_with(name))
}

fn name(device: &Path) -> std::borrow::Cow<'_, str> {
    device.file_name().unwrap_or_default().to_string_lossy()
}

fn read(file: &Path) -> Option<String> {
    Some(read_file(file).ok()?.trim_end().to_owned())
}
