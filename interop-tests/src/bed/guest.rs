//! A QEMU guest whose kernel provides rxe, or drivers for emulated NICs.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use super::{LINK, Machine};
use crate::build::target_dir;
use crate::{Host, Process, Run, scratch_dir, workspace_dir};

const BOOT_PATIENCE: Duration = Duration::from_secs(180);

/// The series whose image has a newer QEMU, and the drivers of its NICs.
const BACKPORTS: &str = "backports";

/// A running guest, with `rxe0` on `eth0` if it has rxe. Its other interfaces are down. It sees the host's `/usr`
/// and `target/` read-only, and takes commands over ssh, as real hardware does.
#[derive(Debug)]
pub struct Guest {
    _ssh_master: Process,
    qemu: Process,
    hypervisor: Arc<Host>,
    neighbour: Arc<Host>,
}

impl Guest {
    /// The address of `eth0`.
    pub const IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
    const IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

    /// The other end of `eth1`, on the [hypervisor](Self::hypervisor).
    pub const SPARE_TAP: &str = "spare";

    /// Boots a guest that has these NICs, each given as the name of a tap to make and QEMU's device. Its
    /// hypervisor is its neighbour too.
    pub fn with_nics(nics: &[(&str, String)]) -> Self {
        let host = Arc::new(Host::new(1));
        for tap in nics.iter().map(|(tap, _)| *tap).chain(["console"]) {
            host.ip(&format!("tuntap add {tap} mode tap"));
            host.ip(&format!("link set {tap} mtu {} txqueuelen 10000 up", LINK.mtu));
        }
        host.ip(&format!("address add {}/24 dev console", host.ipv4()));
        Self::boot(BACKPORTS, (host.clone(), "console"), nics, host)
    }

    /// Boots on `hypervisor`, where `tap` must lead to `neighbour`.
    pub(super) fn boot(
        series: &str,
        (hypervisor, tap): (Arc<Host>, &str),
        nics: &[(&str, String)],
        neighbour: Arc<Host>,
    ) -> Self {
        let images = scratch_dir("guest");
        let mut builder = Command::new(workspace_dir().join("scripts/guest-image"));
        builder.arg(series).arg(&images).start().patience(Duration::from_secs(900)).succeed();

        let (image, target) = (images.join(series), target_dir());
        let settings = format!("ipv4={} ipv6={} mtu={}", Self::IPV4, Self::IPV6, LINK.mtu);
        let mut qemu = hypervisor.command("qemu-system-x86_64");
        if series == BACKPORTS {
            qemu = hypervisor.command(image.join("qemu/usr/bin/qemu-system-x86_64"));
            qemu.arg("-L")
                .arg(image.join("qemu/usr/share/qemu"))
                .args(["-M", "q35", "-cpu", "max"]);
        }
        // Emulation works everywhere, while many CI machines have a /dev/kvm that does not.
        qemu.args(
            "-accel tcg -m 768 -nodefaults -no-reboot -display none -serial stdio".split(' '),
        );
        qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd"));
        qemu.arg("-append").arg(format!(
            "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off {settings} target=\"{}\"",
            target.display()
        ));
        add_interface(&mut qemu, tap, "virtio-net-pci");
        nics.iter().for_each(|(tap, device)| add_interface(&mut qemu, tap, device));
        lend(&mut qemu, "usr", Path::new("/usr"));
        lend(&mut qemu, "alternatives", Path::new("/etc/alternatives"));
        lend(&mut qemu, "target", &target);

        let mut qemu = qemu.start().patience(BOOT_PATIENCE);
        let ready = qemu.wait_for_line("guest ready");
        assert!(
            series == BACKPORTS || ready.contains(&format!("Linux {series}.")),
            "not the kernel asked for: {ready}"
        );

        // One connection carries all commands, because a handshake is slow under emulation.
        let _ = fs::remove_file(images.join(control_socket(&neighbour)));
        let mut master = ssh_from(&neighbour, &["-M"]).arg("echo connected; exec cat").start();
        master.wait_for_line("connected");
        Self { _ssh_master: master, qemu, hypervisor, neighbour }
    }

    /// The host that QEMU runs on.
    pub fn hypervisor(&self) -> &Host {
        &self.hypervisor
    }

    /// The host at the other end of `eth0`.
    pub fn neighbour(&self) -> &Host {
        &self.neighbour
    }

    /// As [`Self::neighbour`], for what must own it.
    pub fn shared_neighbour(&self) -> Arc<Host> {
        Arc::clone(&self.neighbour)
    }

    /// What the kernel has printed.
    pub fn console(&self) -> String {
        self.qemu.stdout()
    }

    /// The ssh command that reaches the guest from its [neighbour](Self::neighbour).
    pub fn ssh() -> Vec<String> {
        let options = [
            "BatchMode=yes",
            "ConnectTimeout=30",
            "IdentityAgent=none",
            "PubkeyAuthentication=no",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "KexAlgorithms=curve25519-sha256",
            "LogLevel=ERROR",
        ];
        let mut words = vec!["ssh".to_owned(), "-Fnone".to_owned()];
        words.extend(options.map(|option| format!("-o{option}")));
        words.push(format!("root@{}", Self::IPV4));
        words
    }

    /// A command that runs `script` there, with the host's programs rather than busybox's.
    pub fn shell(&self, script: &str) -> Command {
        let prelude = r#"PATH=/usr/sbin:/usr/bin:$PATH; ip() { /usr/bin/ip "$@"; }"#;
        self.machine().command(&["sh", "-ec", &format!("{prelude}; {script}")])
    }

    /// The guest as a machine that runs programs under `launcher`, which ends in `rfx run FLAGS --`.
    pub fn with_rfx(&self, addresses: Vec<IpAddr>, launcher: String) -> Machine {
        let machine = self.machine();
        Machine::with_rfxdv(addresses, move |words| {
            machine.command(&Vec::from_iter(launcher.split(' ').chain(words.iter().copied())))
        })
    }

    pub(super) fn machine(&self) -> Machine {
        let neighbour = self.shared_neighbour();
        let addresses = vec![Self::IPV4.into(), Self::IPV6.into()];
        Machine::remote(addresses, Machine::stock_peer_program(), move || ssh_from(&neighbour, &[]))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = fs::remove_file(scratch_dir("guest").join(control_socket(&self.neighbour)));
    }
}

/// Named relative to the images' directory, because a socket's path must be short.
fn control_socket(neighbour: &Host) -> String {
    format!("ssh{}", neighbour.namespace_path().replace('/', "-"))
}

fn ssh_from(neighbour: &Host, flags: &[&str]) -> Command {
    let words = Guest::ssh();
    let mut command = neighbour.command(&words[0]);
    command.current_dir(scratch_dir("guest")).args(flags).arg("-S").arg(control_socket(neighbour));
    command.args(&words[1..]);
    command
}

fn add_interface(qemu: &mut Command, tap: &str, device: &str) {
    qemu.arg("-netdev")
        .arg(format!("tap,id={tap},ifname={tap},script=no,downscript=no,vnet_hdr=off"));
    qemu.arg("-device").arg(format!("{device},netdev={tap},romfile="));
}

fn lend(qemu: &mut Command, tag: &str, directory: &Path) {
    let options = "security_model=none,readonly=on,multidevs=remap";
    qemu.arg("-virtfs")
        .arg(format!("local,mount_tag={tag},path={},{options}", directory.display()));
}
