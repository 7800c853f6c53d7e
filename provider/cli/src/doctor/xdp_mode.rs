//! The mode that AF_XDP will get, and how to get a better one.

use rfx_link::{Forecast, Nic, Obstacle, XdpMode};

use super::Level::Warn;
use super::{Finding, fine};

/// The least MTUs that fit the path MTUs of 4096 and 2048 behind every header, rounded up; and Ethernet's.
pub const USUAL_MTUS: [u32; 3] = [4200, 2200, 1500];

/// What `auto` takes.
pub fn by_default(nic: &Nic) -> Finding {
    let generic = XdpMode::Generic;
    match nic.harm_of_generic_xdp() {
        Some(harm) => fine(format!(
            "none: native XDP may reset the link, and generic XDP would {harm}. `--link xdp` takes it all the same"
        )),
        None if nic.is_virtual => {
            fine(format!("{generic}, which does not slow the interface's other traffic"))
        }
        None => fine(format!("{generic}, since native XDP may reset the link")),
    }
}

/// What `--link xdp` takes.
pub fn at_best(dev: &str, nic: &Nic, mtu: u32, forecast: Option<Forecast>) -> Finding {
    let Some(Forecast { mode, obstacle }) = forecast else {
        return fine("not told before Linux 6.3");
    };
    match obstacle {
        None => fine(mode.to_string()),
        Some(Obstacle::Driver) if mode > XdpMode::Generic => fine(format!("{mode}: the driver has no zero-copy")),
        Some(Obstacle::Driver) => Warn.found(
            format!("{mode}: the driver has no XDP of its own"),
            "name the physical interface with --iface, or use a NIC whose driver has XDP",
        ),
        Some(Obstacle::Mtu) => {
            Warn.found(
                format!("{mode}: the driver has no better at an MTU of {mtu}"),
                format!("ip link set {dev} mtu {}", largest_mtu(nic)),
            )
        }
        Some(Obstacle::Channels) => {
            let half = nic.channels.map_or(1, |it| it.most / 2).max(1);
            let kinds = if nic.channels.is_none_or(|it| it.are_combined) { format!("combined {half}") } else { format!("rx {half} tx {half}") };
            Warn.found(
                format!("{mode}: the driver refuses XDP while more than half of its channels are in use"),
                format!("ethtool -L {dev} {kinds}"),
            )
        }
        Some(Obstacle::Offload(name)) => Warn.found(
            format!("{mode}: the driver refuses XDP while {name} is on"),
            format!("ethtool -K {dev} {name} off"),
        ),
        Some(Obstacle::LockedMemory) => Warn.found(
            format!("{mode}: the locked-memory limit leaves no room for zero-copy"),
            "follow the remedy under locked-memory",
        ),
        Some(Obstacle::VirtualFunction) => {
            fine(format!("{mode}: a native program would lose the frames of Hyper-V's virtual function"))
        }
        Some(Obstacle::Hypervisor) => Warn.found(
            format!("{mode}: the hypervisor offers no better"),
            "give the device ctrl_guest_offloads=on, queue_reset=on and iommu_platform=on, as QEMU names them",
        ),
    }
}

/// The largest of the usual MTUs that costs `--link xdp` no mode.
pub fn largest_mtu(nic: &Nic) -> u32 {
    let [jumbo, _, ethernet] = USUAL_MTUS;
    USUAL_MTUS.into_iter().find(|&mtu| mode_at(nic, mtu) == mode_at(nic, ethernet)).unwrap_or(jumbo)
}

fn mode_at(nic: &Nic, mtu: u32) -> Option<XdpMode> {
    nic.forecast(mtu).map(|forecast| forecast.mode)
}

/// The drivers that no guest has.
#[cfg(test)]
mod tests {
    use rfx_link::{Channels, XdpSupport};

    use super::*;

    fn nic(driver: &str, fragments: bool) -> Nic {
        let xdp =
            XdpSupport { native: true, zero_copy: true, fragments, zero_copy_fragments: fragments };
        Nic { driver: driver.into(), xdp: Some(xdp), ..Nic::default() }
    }

    fn remedy(nic: &Nic, mtu: u32) -> String {
        at_best("eth0", nic, mtu, nic.forecast(mtu)).remedy.unwrap()
    }

    #[test]
    fn mlx5_must_merge_no_frames() {
        let nic = Nic { offloads: vec!["rx-lro".into()], ..nic("mlx5_core", true) };
        assert_eq!(remedy(&nic, 1500), "ethtool -K eth0 rx-lro off");
    }

    #[test]
    fn ena_must_leave_half_its_channels() {
        let nic = Nic {
            channels: Some(Channels { used: 5, most: 8, are_combined: true }),
            ..nic("ena", false)
        };
        assert_eq!(remedy(&nic, 1500), "ethtool -L eth0 combined 4");
    }

    #[test]
    fn the_mtu_that_is_advised_keeps_zero_copy() {
        let nics = [nic("ice", true), nic("ixgbe", false), nic("igc", false)];
        assert_eq!(nics.each_ref().map(largest_mtu), USUAL_MTUS);
        assert_eq!(remedy(&nics[1], 9000), "ip link set eth0 mtu 2200");
    }
}
