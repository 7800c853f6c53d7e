//! The checks of one interface, and of this process's right to use it.

use std::fs;
use std::path::{Path, PathBuf};

use rfx_link::{Driver, Interface, LockedMemory, Offload, Slot, Survey};
use rfx_rnic::{LinkChoice, Mtu, Port};

use super::Level::{self, Fail, Warn};
use super::{Finding, fine, firewall, software, xdp_mode};
use crate::launch::quoted;

#[derive(Debug)]
pub struct Patient {
    interface: Interface,
    survey: Survey,
    driver: Driver,
    link: LinkChoice,
    /// Its name and that of the interface which carries its frames, as a shell needs them.
    dev: String,
    carrier: String,
}

impl Patient {
    pub fn admit(name: Option<&str>, link: LinkChoice) -> Result<Self, rfx_link::Error> {
        let interface = Interface::find(name)?;
        let (survey, driver) = (interface.survey()?, interface.driver().unwrap_or_default());
        let [dev, carrier] = [&interface.name, &survey.carrier].map(|name| {
            let bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            if bare { name.clone() } else { quoted(name) }
        });
        Ok(Self { interface, survey, driver, link, dev, carrier })
    }

    pub fn name(&self) -> &str {
        &self.interface.name
    }

    pub fn findings(&self) -> Vec<(&'static str, Finding)> {
        let mut findings = vec![
            ("privileges", self.privileges()),
            ("interface", self.state()),
            ("address", self.address()),
            ("firewall", firewall::check(&self.interface)),
            ("mtu", self.mtu()),
            ("driver", self.driver()),
            ("offloads", self.offloads()),
            ("roce-device", self.rival()),
            ("xdp-program", self.occupant()),
        ];
        if matches!(self.link, LinkChoice::Auto | LinkChoice::Udp) {
            findings.push(("buffers", buffers(Offload::buffers(&self.interface))));
        }
        if self.may_use_xdp() || self.spares_host() {
            findings.push(("xdp-mode", self.mode()));
        }
        if self.may_use_xdp() {
            findings.extend([("queues", self.queues()), ("locked-memory", self.locked_memory())]);
        }
        findings
    }

    fn gets_udp(&self) -> bool {
        let has_no_other = !self.survey.offers_xdp(&self.interface);
        self.link == LinkChoice::Udp || self.link == LinkChoice::Auto && has_no_other
    }

    fn may_use_xdp(&self) -> bool {
        self.link != LinkChoice::Packet && !self.gets_udp()
    }

    /// Whether `auto` passes over AF_XDP that this process may use.
    fn spares_host(&self) -> bool {
        self.link == LinkChoice::Auto
            && self.survey.af_xdp.is_ok()
            && self.survey.nic.harm_of_generic_xdp().is_some()
    }

    /// How bad it is to be left without AF_XDP.
    fn without_xdp(&self) -> Level {
        if self.link == LinkChoice::Xdp { Fail } else { Warn }
    }

    fn privileges(&self) -> Finding {
        const GRANT: &str = "run as root, or give the process CAP_NET_RAW, CAP_NET_ADMIN and \
            CAP_BPF as ambient capabilities (AmbientCapabilities= in a systemd unit). Do not use \
            setcap, which disables the preload";
        match (&self.survey.raw_frames, &self.survey.af_xdp) {
            _ if self.gets_udp() => fine("this process gets the UDP link, which needs none"),
            _ if self.interface.is_layer_3 => {
                Fail.explained(rfx_link::Error::NotEthernet { interface: self.name().into() })
            }
            (Err(error), _) => Fail.found(format!("cannot make a packet socket: {error}"), GRANT),
            (Ok(()), Ok(())) => fine("this process may use AF_XDP and the packet link"),
            _ if self.link == LinkChoice::Packet => fine("this process may use the packet link"),
            (Ok(()), Err(error)) => {
                let remedy = if error.kind() != std::io::ErrorKind::PermissionDenied {
                    "use a kernel with CONFIG_XDP_SOCKETS, and let the process make AF_XDP sockets \
                     (RestrictAddressFamilies= in a systemd unit)"
                } else if software::in_user_namespace() {
                    "run outside this user namespace, where no capability allows BPF"
                } else {
                    GRANT
                };
                let found = format!("this process may not use AF_XDP: {error}");
                self.without_xdp().found(found, remedy)
            }
        }
    }

    fn state(&self) -> Finding {
        let (dev, devices) = (&self.dev, self.survey.devices);
        if !self.interface.up {
            let remedy =
                "check its cable and switch port, or bring up the other end of its veth pair";
            Fail.found(format!("{dev} has no carrier"), remedy)
        } else if devices >= Slot::COUNT.into() {
            let found = format!("{dev} has {devices} rfx devices open, which is the limit");
            Fail.found(found, "end one of their processes (`ss -xap | grep @rfx/` lists them)")
        } else {
            let speed = self.interface.speed.map(|speed| format!(" at {speed} Mbit/s"));
            fine(format!("{dev} is up{}; rfx devices open: {devices}", speed.unwrap_or_default()))
        }
    }

    fn address(&self) -> Finding {
        match self.interface.addresses.iter().find(|address| address.is_ipv4()) {
            Some(address) => fine(format!(
                "GID 1 is {address}; give programs that index, since GID 0 is link-local"
            )),
            None => Warn.found(
                "there is no IPv4 address, so GID 1 is empty, and GID 0 crosses no router",
                format!(
                    "ip address add ADDRESS/PREFIX dev {}, or give programs the index of an IPv6 \
                     GID from `rfx run -- ibv_devinfo -v`",
                    self.dev
                ),
            ),
        }
    }

    fn mtu(&self) -> Finding {
        let (mtu, dev) = (self.interface.mtu, &self.dev);
        let Ok(Port { active_mtu, .. }) = Port::find(Some(self.name())) else {
            return Fail.found(
                format!("{mtu} is too small for RoCE"),
                format!("ip link set {dev} mtu 1500"),
            );
        };
        let found = format!("{mtu} gives a path MTU of {}", active_mtu.bytes());
        let [jumbo, ..] = xdp_mode::USUAL_MTUS;
        let best = if self.link == LinkChoice::Xdp {
            xdp_mode::largest_mtu(&self.survey.nic)
        } else {
            jumbo
        };
        if active_mtu < Mtu::B4096 && mtu >= best {
            fine(found + "; a larger one would cost AF_XDP its mode")
        } else if active_mtu < Mtu::B4096 {
            let remedy =
                format!("ip link set {dev} mtu {best}, if the switches and peers allow it");
            Warn.found(found + "; a larger one would take fewer frames", remedy)
        } else if self.may_use_xdp() && !rfx_link::kernel_is_at_least(6, 6) {
            Warn.found(found + ", but only 2048 on this kernel's AF_XDP", "use Linux 6.6 or later")
        } else {
            fine(found)
        }
    }

    fn driver(&self) -> Finding {
        let Driver { name, version, firmware } = &self.driver;
        let told = [("", name), ("version ", version), ("firmware ", firmware)].into_iter();
        let told =
            told.filter(|(_, text)| !text.is_empty()).map(|(what, text)| format!("{what}{text}"));
        let told = told.collect::<Vec<_>>().join(", ");
        fine(if told.is_empty() { "it does not give its name".into() } else { told })
    }

    fn offloads(&self) -> Finding {
        let on = |name: &&str| self.survey.nic.has_offload(name);
        let merging = ["rx-udp-gro-forwarding", "rx-gro-list"].into_iter().filter(on);
        let merging: Vec<_> = merging.filter(|_| on(&"rx-gro")).collect();
        let dev = &self.carrier;
        if self.gets_udp() {
            fine("none is in the UDP link's way")
        } else if !merging.is_empty() {
            Warn.found(
                format!("{} can merge RoCE packets, which are then lost", merging.join(" and ")),
                format!("ethtool -K {dev} {} off", merging.join(" off ")),
            )
        } else if self.interface.vlan.is_some() && on(&"rx-vlan-hw-parse") {
            let found = "the NIC strips VLAN tags, so frames pass XDP and take the packet link";
            Warn.found(found, format!("ethtool -K {dev} rxvlan off"))
        } else {
            fine("none is in the way")
        }
    }

    fn rival(&self) -> Finding {
        let Some(device) = kernel_device_on(self.name()) else {
            return fine("the kernel has none on this interface");
        };
        let name = device.file_name().unwrap_or_default().to_string_lossy();
        let remedy = match fs::read_link(device.join("device")) {
            Ok(bus) if !device.join("parent").exists() => format!(
                "use {name} without rfx, or turn it off: devlink dev param set pci/{0} name \
                 enable_roce value false cmode driverinit; devlink dev reload pci/{0}",
                bus.file_name().unwrap_or_default().display()
            ),
            _ => format!("rdma link delete {name}"),
        };
        let level = if self.gets_udp() { Fail } else { Warn };
        level.found(format!("{name} also serves {}, and only one can receive", self.dev), remedy)
    }

    fn occupant(&self) -> Finding {
        let dev = &self.carrier;
        match &self.survey.xdp_program {
            _ if self.survey.rfx_has_xdp && self.link != LinkChoice::Xdp => {
                fine("that of an rfx process")
            }
            _ if self.survey.rfx_has_xdp => Fail.found(
                "another rfx process has AF_XDP",
                "end that process, or share the interface with `--link auto`",
            ),
            Some((id, name)) => self.without_xdp().found(
                format!(
                    "{} (id {id}) is attached: it rules out AF_XDP, and may drop RoCE frames",
                    name.as_deref().unwrap_or("another program")
                ),
                format!(
                    "stop its owner (`bpftool prog show id {id}`), or: ip link set {dev} xdp off; \
                     ip link set {dev} xdpgeneric off"
                ),
            ),
            None => fine("none is attached"),
        }
    }

    fn mode(&self) -> Finding {
        if self.interface.bonded {
            let remedy = "choose an interface outside any bond with --iface";
            return self.without_xdp().found("none: AF_XDP cannot receive from a bond", remedy);
        }
        match self.link {
            LinkChoice::Auto => xdp_mode::by_default(&self.survey.nic),
            _ => xdp_mode::at_best(
                &self.carrier,
                &self.survey.nic,
                self.interface.mtu,
                self.survey.forecast(self.interface.mtu),
            ),
        }
    }

    fn queues(&self) -> Finding {
        fine(format!("{} to receive on, each with its own AF_XDP socket", self.survey.queues))
    }

    fn locked_memory(&self) -> Finding {
        let LockedMemory { limit, wanted, planned, least } = if self.link == LinkChoice::Xdp {
            self.survey.locked_at_best
        } else {
            self.survey.locked
        };
        let Some(limit) = limit.filter(|_| planned < wanted || wanted > limit.unwrap_or(0)) else {
            return fine(format!("AF_XDP can have the {} KiB that it wants", wanted >> 10));
        };
        // A device takes half of the limit.
        let remedy = format!(
            "ulimit -l {0} (LimitMEMLOCK={0}K in a systemd unit), or grant CAP_IPC_LOCK",
            wanted >> 9
        );
        let [limit, least, planned, wanted] =
            [limit, least, planned, wanted].map(|bytes| bytes >> 10);
        if limit < least {
            let found = format!("the limit is {limit} KiB, and AF_XDP needs {least} KiB");
            return self.without_xdp().found(found, remedy);
        }
        let found = format!(
            "the limit of {limit} KiB leaves AF_XDP {planned} of the {wanted} KiB that it wants, so \
             bursts may be lost"
        );
        Warn.found(found, remedy)
    }
}

fn buffers(granted: std::io::Result<[usize; 2]>) -> Finding {
    const WANTED: usize = Offload::BUFFER;
    let least = match granted {
        Ok([receive, send]) => receive.min(send),
        Err(error) => {
            return Warn
                .found(format!("cannot make a UDP socket: {error}"), "let the process make them");
        }
    };
    if least >= WANTED {
        return fine(format!("a UDP socket gets the {} KiB that it asks for", WANTED >> 10));
    }
    let found = format!(
        "a UDP socket gets {} of the {} KiB that it asks for. With all of that, {} times as many frames \
         could wait while the program is busy, so bulk would slow less and stock peers would lose fewer",
        least >> 10,
        WANTED >> 10,
        WANTED.div_ceil(least.max(1)),
    );
    Warn.found(found, format!("sysctl net.core.rmem_max={WANTED} net.core.wmem_max={WANTED}"))
}

/// Its directory in sysfs, which is looked for where libibverbs looks.
fn kernel_device_on(interface: &str) -> Option<PathBuf> {
    let entries =
        |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|e| e.path());
    let sysfs = PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    // Under `rfx run`, rfx's own are there too.
    let is_ours =
        |device: &PathBuf| fs::read(device.join("node_desc")).is_ok_and(|it| it == b"rfx\n");
    entries(&sysfs.join("class/infiniband")).filter(|device| !is_ours(device)).find(|device| {
        let ports = entries(&device.join("ports"));
        let mut gids = ports.flat_map(|port| entries(&port.join("gid_attrs/ndevs")));
        gids.any(|gid| fs::read_to_string(gid).is_ok_and(|name| name.trim_end() == interface))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No namespace has limits of its own.
    #[test]
    fn the_usual_limit_on_socket_buffers_is_named_with_what_it_costs() {
        let Finding { status, found, remedy } = buffers(Ok([4 << 20, 212_992]));
        assert!(
            status == Warn && found.contains("208 of the 4096 KiB") && found.contains("20 times")
        );
        assert_eq!(remedy.unwrap(), "sysctl net.core.rmem_max=4194304 net.core.wmem_max=4194304");
        assert_eq!(buffers(Ok([4 << 20; 2])).status, Level::Ok);
    }
}
