//! The guest's NICs, and running programs at both ends of one.

use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use rfx_interop::bed::{Bed, Guest, Machine};
use rfx_interop::{CProgram, Process, Run, rfx_binary, wait_until};
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Model {
    /// Of its interface in the guest, and of the tap at its other end.
    pub name: &'static str,
    number: u8,
    device: &'static str,
    /// What `--link xdp` and `auto` get at an MTU of 1500.
    pub best: &'static str,
    pub by_default: &'static str,
}

const ZERO_COPY: &str = "native XDP, zero-copy";
const GENERIC: &str = "generic XDP, copy mode";

pub const IGB: Model =
    Model { name: "igb", number: 1, device: "igb", best: ZERO_COPY, by_default: "xdp" };
pub const VIRTIO: Model = Model {
    name: "virtio",
    number: 2,
    device: "virtio-net-pci,disable-legacy=on,iommu_platform=on",
    best: ZERO_COPY,
    by_default: "udp",
};
pub const E1000E: Model =
    Model { name: "e1000e", number: 3, device: "e1000e", best: GENERIC, by_default: "xdp" };
pub const VMXNET3: Model = Model {
    name: "vmxnet3",
    number: 4,
    device: "vmxnet3",
    best: "native XDP, copy mode",
    by_default: "udp",
};
pub const MODELS: [Model; 4] = [IGB, VIRTIO, E1000E, VMXNET3];

/// The last parts of the two ends' addresses.
pub const OUTSIDE: u8 = 1;
pub const INSIDE: u8 = 2;
pub const PINGPONG: &str = "ibv_rc_pingpong -g 1 -c -e -n 20";
const COUNTERS: &str = "/tmp/counters";
const PATIENCE: Duration = Duration::from_secs(100);

impl Model {
    fn mac(self) -> String {
        format!("02:00:00:00:01:{:02}", self.number)
    }

    pub fn ipv4(self, end: u8) -> IpAddr {
        [198, 18, self.number, end].into()
    }

    fn addresses(self, end: u8) -> [IpAddr; 2] {
        [self.ipv4(end), [0x2001, 0xdb8, self.number.into(), 0, 0, 0, 0, end.into()].into()]
    }

    /// The arguments of `ip` that give an end its addresses.
    fn configuration(self, end: u8) -> [String; 2] {
        let [v4, v6] = self.addresses(end);
        [format!("{v4}/24"), format!("{v6}/64")]
            .map(|it| format!("address add {it} dev {}", self.name))
    }
}

pub fn boot() -> Guest {
    let guest =
        Guest::with_nics(&MODELS.map(|it| (it.name, format!("{},mac={}", it.device, it.mac()))));
    for model @ Model { name, .. } in MODELS {
        model.configuration(OUTSIDE).iter().for_each(|it| _ = guest.neighbour().ip(it));
        let [v4, v6] = model.configuration(INSIDE);
        let found = format!("$(grep -l {} /sys/class/net/*/address | cut -d/ -f5)", model.mac());
        guest
            .shell(&format!(
                "ip link set {found} name {name}; ip link set {name} up; ip {v4}; ip {v6}"
            ))
            .run();
    }
    // Two queues, with rings as large as those of fast NICs.
    guest.shell("ethtool -L igb combined 2; ethtool -G igb rx 2048; ethtool -N igb rx-flow-hash udp4 sdfn").run();
    guest
}

pub struct Nic<'a> {
    pub guest: &'a Guest,
    pub model: Model,
}

impl<'a> Nic<'a> {
    /// Ends what an earlier test has left running in the guest, and forgets its counters.
    pub fn afresh(guest: &'a Guest, model: Model) -> Self {
        let users = "$(grep -ls librfx /proc/[0-9]*/maps | cut -d/ -f3)";
        guest
            .shell(&format!("for id in {users}; do kill -9 $id || true; done; rm -f {COUNTERS}"))
            .run();
        let nic = Self { guest, model };
        nic.set_mtu(1500);
        nic
    }

    /// Runs `script` in the guest, where `$dev` is the interface, and returns what it prints.
    pub fn shell(&self, script: &str) -> String {
        self.guest.shell(&format!("dev={}; {script}", self.model.name)).run().stdout.trim().into()
    }

    pub fn set_mtu(&self, mtu: u32) {
        self.guest.neighbour().ip(&format!("link set {} mtu {mtu}", self.model.name));
        self.shell(&format!("ip link set $dev mtu {mtu}"));
        self.await_carrier();
    }

    pub fn await_carrier(&self) {
        wait_until("the link is up", || self.shell("cat /sys/class/net/$dev/carrier") == "1");
    }

    pub fn carrier_changes(&self) -> String {
        self.shell("cat /sys/class/net/$dev/carrier_changes")
    }

    /// The id of the XDP program, or nothing.
    pub fn program(&self) -> String {
        self.shell("ip link show $dev | sed -n 's/.*prog.xdp.* id \\([0-9]*\\).*/\\1/p'")
    }

    fn launcher(&self, link: &str) -> String {
        let rfx = rfx_binary();
        format!(
            "env RFX_COUNTERS={COUNTERS} {} run --iface {} --link {link} --",
            rfx.display(),
            self.model.name
        )
    }

    /// The first line that it prints is its process id.
    pub fn inside(&self, link: &str, program: &str) -> Process {
        self.guest
            .shell(&format!("echo $$; exec {} {program}", self.launcher(link)))
            .start()
            .patience(PATIENCE)
    }

    pub fn outside(&self, program: &str) -> Command {
        self.bed("xdp").peer.command(&Vec::from_iter(program.split(' ')))
    }

    pub fn bed(&self, link: &str) -> Bed {
        let (host, Model { name, .. }) = (self.guest.shared_neighbour(), self.model);
        let flags = ["--iface", name, "--link", "udp", "--extensions", "off"];
        let peer = Machine::rfx(self.model.addresses(OUTSIDE).into(), move |program| {
            host.rfx(&flags, program)
        });
        Bed::without_relay(
            self.guest.with_rfx(self.model.addresses(INSIDE).into(), self.launcher(link)),
            peer,
        )
    }

    /// Starts `program` as a server outside, and then as its client inside.
    pub fn call_out(&self, link: &str, program: &str) -> [Process; 2] {
        let port = fastrand::u16(20000..30000);
        let mut server = self.outside(&format!("{program} -p {port}")).start().patience(PATIENCE);
        server.wait_for_port(port);
        [self.inside(link, &format!("{program} -p {port} {}", self.model.ipv4(OUTSIDE))), server]
    }

    pub fn pingpong(&self, link: &str) {
        for mut end in self.call_out(link, PINGPONG) {
            let output = end.succeed();
            assert!(
                output.stdout.contains("20 iters") && !output.stdout.contains("invalid"),
                "{output}"
            );
        }
    }

    /// Starts a server inside that gets no client. Returns it with its process id and its QP number.
    pub fn idle(&self, link: &str) -> (Process, String, u32) {
        let port = fastrand::u16(20000..30000);
        let mut server = self.inside(link, &format!("stdbuf -oL {PINGPONG} -p {port}"));
        let (id, address) = (server.read_line(), server.wait_for_line("local address"));
        let qpn = u32::from_str_radix(&address.split_once("QPN 0x").unwrap().1[..6], 16).unwrap();
        (server, id, qpn)
    }

    /// The command line that opens the device, and polls it so many times.
    pub fn empty_polls(count: u32) -> String {
        let program =
            CProgram::new("empty-polls", &["interop-tests/tests/drivers/empty_polls.c"]).build();
        format!("{} {count}", program.display())
    }

    /// The counters of each device that has closed in the guest since the last call.
    pub fn take_counters(&self) -> Vec<Value> {
        let lines =
            self.shell(&format!("touch {COUNTERS}; mv {COUNTERS} /tmp/taken; cat /tmp/taken"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
