//! What XDP would get from a NIC's driver, and what it would cost the host. Attaching a program to find out
//! would reset many NICs.

use super::queries::{Channels, Queries, XdpSupport};
use crate::descriptors::read_file;
use crate::netlink::Device;
use crate::xdp::Plan;
use crate::{XdpMode, sys};

/// The offloads that any generic program turns off for good, and some drivers' native ones.
pub(crate) const MERGING: [&str; 2] = ["rx-lro", "rx-gro-hw"];
/// Up to this many Mbit/s, a core keeps up with a link frame by frame.
const SLOW: u32 = 2500;
const GIGABIT: [&str; 3] = ["e1000", "e1000e", "igb"];
/// The MTU that fits a page beside the kernel's headroom and trailer.
const ONE_PAGE: u32 = 3498;
/// The largest MTUs of native XDP, where they are less than that.
const NATIVE_MTUS: [(&str, u32); 5] =
    [("igb", 3046), ("ixgbe", 3050), ("igc", 1500), ("gve", 2030), ("vmxnet3", 3494)];

/// The device that carries an interface's frames.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub driver: String,
    /// Software made it, so it has no link to reset.
    pub is_virtual: bool,
    pub is_ipvlan: bool,
    /// In Mbit/s.
    pub speed: Option<u32>,
    /// The offloads that are on, by the kernel's names.
    pub offloads: Vec<String>,
    /// `None` before Linux 6.3.
    pub xdp: Option<XdpSupport>,
    pub channels: Option<Channels>,
    /// How many buffers it holds for each RX queue.
    pub rx_ring: Option<u32>,
    /// What a virtio device has agreed on with its hypervisor: a `0` or `1` for each feature.
    pub virtio_features: Option<String>,
}

/// The best mode that a driver has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    pub mode: XdpMode,
    /// Why there is no better.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Driver,
    Mtu,
    /// The driver wants half of its channels for XDP to send on.
    Channels,
    /// A native program would run on the virtual function too, whose frames no socket here can take.
    VirtualFunction,
    Hypervisor,
    /// The driver has no XDP while this offload is on.
    Offload(&'static str),
    LockedMemory,
}

impl Nic {
    pub(crate) fn of(device: &Device) -> Self {
        let (name, queries) = (&device.name, Queries::about(device.index));
        let [driver, ..] = sys::driver_strings(name).unwrap_or_default();
        let file = |file| read_file(format!("/sys/class/net/{name}/{file}")).ok();
        // `/sys` may show another network namespace.
        let is_virtio =
            driver == "virtio_net" && file("ifindex") == Some(format!("{}\n", device.index));
        Self {
            // A link that is being reset has no speed.
            speed: sys::speed(name).or(GIGABIT.contains(&&*driver).then_some(1000)),
            driver,
            is_virtual: device.is_virtual,
            is_ipvlan: device.is_ipvlan,
            offloads: queries.offloads(),
            xdp: queries.xdp_support(),
            channels: queries.channels(),
            rx_ring: sys::rx_ring(name),
            virtio_features: is_virtio.then(|| file("device/features")).flatten(),
        }
    }

    pub fn has_offload(&self, name: &str) -> bool {
        self.offloads.iter().any(|offload| offload == name)
    }

    fn merging(&self) -> Option<&'static str> {
        MERGING.into_iter().find(|name| self.has_offload(name))
    }

    /// What a generic program would do to the host, if that is any harm.
    pub fn harm_of_generic_xdp(&self) -> Option<String> {
        if let Some(offload) = self.merging() {
            return Some(format!("turn off {offload}"));
        }
        if self.is_ipvlan {
            return Some("turn off the LRO of the NIC under it".into());
        }
        (self.has_offload("rx-gro") && !self.is_virtual && !self.is_slow())
            .then(|| "suspend GRO".into())
    }

    /// Whether to send it no UDP datagram that needs cutting up. It would do that itself, which QEMU's igb gets
    /// wrong without a word, and at its speed there is little to gain.
    pub(crate) fn wants_single_datagrams(&self) -> bool {
        self.has_offload("tx-udp-segmentation") && !self.is_virtual && self.is_slow()
    }

    fn is_slow(&self) -> bool {
        self.speed.is_some_and(|speed| speed <= SLOW)
    }

    /// `None` if the kernel is too old to tell.
    pub fn forecast(&self, mtu: u32) -> Option<Forecast> {
        let found = |mode, obstacle| Some(Forecast { mode, obstacle: Some(obstacle) });
        if self.driver == "hv_netvsc" {
            return found(XdpMode::Generic, Obstacle::VirtualFunction);
        }
        let xdp = self.xdp?;
        if let Some(offload) =
            self.merging().filter(|_| ["gve", "mlx5_core"].contains(&&*self.driver))
        {
            return found(XdpMode::Generic, Obstacle::Offload(offload));
        }
        let native_mtu = NATIVE_MTUS.iter().find(|(driver, _)| *driver == self.driver);
        let native_mtu =
            native_mtu.map_or(if xdp.fragments { u32::MAX } else { ONE_PAGE }, |it| it.1);
        let halves_channels = ["ena", "gve"].contains(&&*self.driver);
        match () {
            () if halves_channels && self.channels.is_some_and(|it| it.used > it.most / 2) => {
                found(XdpMode::Generic, Obstacle::Channels)
            }
            () if !xdp.native => found(XdpMode::Generic, Obstacle::Driver),
            () if self.virtio_fixes_offloads() => found(XdpMode::Generic, Obstacle::Hypervisor),
            () if mtu > native_mtu => found(XdpMode::Generic, Obstacle::Mtu),
            () if !xdp.zero_copy => found(XdpMode::NativeCopy, Obstacle::Driver),
            () if self.virtio_lacks_zero_copy() => found(XdpMode::NativeCopy, Obstacle::Hypervisor),
            () if Plan::needs_several_chunks(mtu) && !xdp.zero_copy_fragments => {
                found(XdpMode::NativeCopy, Obstacle::Mtu)
            }
            () => Some(Forecast { mode: XdpMode::ZeroCopy, obstacle: None }),
        }
    }

    /// How many buffers the NIC would keep for each queue, if it may have zero-copy at this MTU.
    pub(crate) fn zero_copy_ring(&self, mtu: u32) -> Option<usize> {
        const LARGEST_DEFAULT: u32 = 2048;
        let unforeseen = !self.is_virtual && !Plan::needs_several_chunks(mtu);
        let may = self.forecast(mtu).map_or(unforeseen, |it| it.mode == XdpMode::ZeroCopy);
        may.then_some(self.rx_ring.unwrap_or(LARGEST_DEFAULT) as usize)
    }

    /// The hypervisor merges frames, or leaves out their checksums, and cannot be told to stop.
    fn virtio_fixes_offloads(&self) -> bool {
        const CONTROL_OF_OFFLOADS: usize = 2;
        const GUEST_OFFLOADS: [usize; 7] = [1, 7, 8, 9, 10, 54, 55];
        self.virtio_has(CONTROL_OF_OFFLOADS) == Some(false)
            && GUEST_OFFLOADS.iter().any(|&bit| self.virtio_has(bit) == Some(true))
    }

    fn virtio_lacks_zero_copy(&self) -> bool {
        const PLATFORM_DMA: usize = 33;
        const RING_RESET: usize = 40;
        [PLATFORM_DMA, RING_RESET].iter().any(|&bit| self.virtio_has(bit) == Some(false))
    }

    fn virtio_has(&self, bit: usize) -> Option<bool> {
        Some(*self.virtio_features.as_ref()?.as_bytes().get(bit)? == b'1')
    }
}

/// The drivers that no guest has.
#[cfg(test)]
mod tests {
    use super::*;
    use XdpMode::*;

    fn nic(driver: &str, fragments: bool, zero_copy_fragments: bool) -> Nic {
        let xdp =
            Some(XdpSupport { native: true, zero_copy: true, fragments, zero_copy_fragments });
        Nic { driver: driver.into(), xdp, ..Nic::default() }
    }

    #[test]
    fn a_large_mtu_costs_each_driver_its_own_mode() {
        let modes = |nic: Nic| [1500, 2200, 4200].map(|mtu| nic.forecast(mtu).unwrap().mode);
        assert_eq!(modes(nic("ice", true, true)), [ZeroCopy; 3]);
        assert_eq!(modes(nic("mlx5_core", true, false)), [ZeroCopy, ZeroCopy, NativeCopy]);
        assert_eq!(modes(nic("ixgbe", false, false)), [ZeroCopy, ZeroCopy, Generic]);
        assert_eq!(modes(nic("igc", false, false)), [ZeroCopy, Generic, Generic]);
    }

    #[test]
    fn hyper_v_never_gets_a_native_program_on_any_kernel() {
        for nic in
            [nic("hv_netvsc", true, true), Nic { driver: "hv_netvsc".into(), ..Nic::default() }]
        {
            assert_eq!(
                (nic.forecast(1500).unwrap().mode, nic.zero_copy_ring(1500)),
                (Generic, None)
            );
        }
    }

    #[test]
    fn ena_and_gve_need_half_of_their_channels() {
        let mode = |driver, used| {
            let channels = Some(Channels { used, most: 8, are_combined: driver != "gve" });
            Nic { channels, ..nic(driver, false, false) }.forecast(1500).unwrap().mode
        };
        assert_eq!([mode("ena", 5), mode("gve", 8)], [Generic; 2]);
        assert_eq!([mode("ena", 4), mode("ice", 8)], [ZeroCopy; 2]);
    }

    #[test]
    fn generic_xdp_harms_a_nic_that_merges_frames_or_is_fast() {
        let harm = |offloads: &[&str], speed| {
            let offloads = offloads.iter().map(ToString::to_string).collect();
            Nic { offloads, speed, ..Nic::default() }.harm_of_generic_xdp()
        };
        assert_eq!(harm(&["rx-gro", "rx-gro-hw"], Some(1000)).unwrap(), "turn off rx-gro-hw");
        assert_eq!(harm(&["rx-gro"], Some(25_000)).unwrap(), "suspend GRO");
        assert_eq!([harm(&["rx-gro"], Some(1000)), harm(&[], Some(25_000))], [None, None]);
    }
}
