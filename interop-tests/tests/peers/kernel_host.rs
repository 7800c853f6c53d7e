//! rfx on a host whose kernel has RDMA, where libibverbs prefers netlink to rfx's device tree.

use std::process::Command;

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::{CProgram, Run, rfx_binary, wait_until};

const PORT: u16 = 18515;
const RFX0: &str = "198.51.100.2";

fn connect_eth1(bed: &Bed, guest: &Guest) {
    let (outside, tap) = (guest.hypervisor(), Guest::SPARE_TAP);
    outside.sysctl(&format!("net/ipv6/conf/{tap}/disable_ipv6"), "0");
    outside.ip(&format!("address replace 198.51.100.1/24 dev {tap}"));
    outside.ip(&format!("link set {tap} up"));
    outside.wait_for_link(tap);
    let setup = format!("/usr/bin/ip address replace {RFX0}/24 dev eth1 && ip link set eth1 up");
    bed.peer.command(&["sh", "-c", &setup]).run();
}

/// `line` in the guest, with `rfx0` on `eth1`.
fn under_rfx(bed: &Bed, line: &str) -> Command {
    let rfx = rfx_binary();
    let launcher = [rfx.to_str().unwrap(), "run", "--iface", "eth1", "--link", "xdp", "--"];
    bed.peer.command(&Vec::from_iter(launcher.into_iter().chain(line.split(' '))))
}

pub fn librdmacm_reaches_both(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    connect_eth1(bed, guest);
    let program = CProgram::new("cm-beside", &["interop-tests/tests/peers/beside.c"]);
    let program = program.flag("-lrdmacm").build();
    under_rfx(bed, &format!("{} all {RFX0}", program.display())).run();
    Ok(())
}

/// Inside the guest, one `rfx run` environment serves both `rfx0` on `eth1` and `rxe0` on `eth0`.
pub fn rfx_runs_beside_rxe(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    let (outside, tap) = (guest.hypervisor(), Guest::SPARE_TAP);
    connect_eth1(bed, guest);
    bed.peer.command(&["test", "-d", "/sys/module/ib_core"]).run();

    // A guest is the one place where a test may reserve huge pages.
    bed.peer.command(&["sh", "-c", "echo 8 >/proc/sys/vm/nr_hugepages"]).run();
    let free_huge_pages = || {
        let file = "/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages";
        bed.peer.command(&["cat", file]).run().stdout.trim().parse::<u32>().unwrap()
    };

    let inside = |line: &str| under_rfx(bed, line);
    let devices = inside("ibv_devices").run().stdout;
    assert!(devices.contains("rfx0") && devices.contains("rxe0"), "{devices}");

    let pingpong = "-g 1 -c -e -n 100";
    let to_rfx0 = outside.rfx(&["--iface", tap], "ibv_rc_pingpong");
    let to_rxe0 = bed.rfx.command(&["ibv_rc_pingpong"]);
    for (device, address, mut client) in
        [("rfx0", RFX0.to_owned(), to_rfx0), ("rxe0", Guest::IPV4.to_string(), to_rxe0)]
    {
        let mut server = inside(&format!("ibv_rc_pingpong -d {device} {pingpong}")).start();
        wait_until("the server listens", || bed.peer.listens_on(PORT) || !server.is_running());
        assert!(server.is_running(), "on {device}: {}", server.wait());
        if device == "rfx0" {
            // A kernel that does not tell whether the driver has zero-copy is given room for that.
            wait_until("packet memory is on huge pages", || (2..=3).contains(&free_huge_pages()));
        }
        client.args(pingpong.split(' ')).arg(address).run();
        let server = server.succeed();
        assert!(server.stdout.contains("100 iters in"), "on {device}: {server}");
        assert!(!server.stdout.contains("invalid data"), "on {device}: {server}");
    }
    wait_until("the huge pages are back", || free_huge_pages() == 8);
    Ok(())
}
