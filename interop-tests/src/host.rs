//! A host: a network namespace that programs and threads can run in.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use crate::build::target_dir;
use crate::turn::Turn;
use crate::{Run, rfx_binary, sys};

/// A network namespace with no name. Only descriptors and processes keep it alive, so nothing is
/// left behind however the test ends.
///
/// While one thread has hosts, other threads wait to make theirs. Tests therefore run one at a
/// time, and a test must make all of its hosts on one thread.
#[derive(Debug)]
pub struct Host {
    namespace: File,
    number: u8,
    _turn: Arc<Turn>,
}

impl Host {
    /// A host with only a loopback interface. `number` ends the addresses it gets on a link.
    pub fn new(number: u8) -> Self {
        let turn = Turn::take();
        let create =
            || sys::unshare_network().and_then(|()| File::open("/proc/thread-self/ns/net"));
        let namespace = on_a_thread(create).unwrap_or_else(|error| {
            panic!("cannot make a network namespace ({error}): run as root, or use `make test`")
        });
        let host = Self { namespace, number, _turn: turn };
        host.sysctl("net/ipv6/conf/default/accept_dad", "0");
        host.ip("link set lo up");
        host
    }

    /// This host's address on a link, in 192.0.2.0/24.
    pub fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.number)
    }

    /// This host's global address on a link, in 2001:db8::/64.
    pub fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number.into())
    }

    /// Both of this host's addresses.
    pub fn addresses(&self) -> [IpAddr; 2] {
        [self.ipv4().into(), self.ipv6().into()]
    }

    /// This host's Ethernet address on a link.
    pub fn mac(&self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.number]
    }

    /// A path that names this host's namespace, as in `ip link set DEV netns PATH`.
    pub fn namespace_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    /// A command that runs on this host, and is killed when the thread that starts it ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // Cargo sets it too, but not for a test or benchmark that is started by hand.
        command.env("RFX_RECORDS", target_dir().join("interop/records"));
        let namespace = self.namespace.try_clone().expect("out of descriptors");
        sys::start_in(&mut command, namespace.into());
        sys::die_with_parent(&mut command);
        command
    }

    /// The command `rfx run FLAGS -- PROGRAM` on this host; add the program's arguments to it.
    pub fn rfx(&self, flags: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(rfx_binary());
        command.arg("run").args(flags).arg("--").arg(program);
        command
    }

    /// Runs `work` on a thread of this host. Sockets and threads that it makes stay on the host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_a_thread(|| {
            sys::join_network(&self.namespace).expect("cannot enter the host's namespace");
            work()
        })
    }

    /// One of the counters of this host's kernel, as `nstat` names it.
    pub fn kernel_count(&self, name: &str) -> u64 {
        let table = self.command("nstat").args(["-asz", name]).run().stdout;
        let count = table.split_whitespace().skip_while(|word| *word != name).nth(1);
        count.and_then(|count| count.parse().ok()).unwrap_or_else(|| panic!("no {name}: {table}"))
    }

    /// Runs `ip` with `arguments`, split at spaces, and returns what it printed.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        self.command("ip").args(arguments.split_whitespace()).run().stdout
    }

    /// How many frames the XDP program has redirected from each RX queue. On a veth, a frame arrives
    /// on the queue with the number of the TX queue that sent it.
    pub fn frames_by_queue(&self) -> Vec<u64> {
        let statistics = self.command("ethtool").args(["-S", crate::IFACE]).run().stdout;
        let counts = statistics.lines().filter_map(|line| line.split_once("_xdp_redirect: "));
        counts.map(|(_, count)| count.parse().unwrap()).collect()
    }

    /// Sets a kernel parameter, such as `net/ipv4/ip_forward`, for this host alone.
    pub fn sysctl(&self, name: &str, value: &str) {
        assert!(name.starts_with("net/"), "{name} is not private to a network namespace");
        self.enter(|| fs::write(format!("/proc/sys/{name}"), value))
            .unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
    }
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}
