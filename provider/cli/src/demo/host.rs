//! Hosts that exist only as long as this process does.
//!
//! A namespace without a name ends with its last user, and the kernel kills our children when we
//! die. So there is nothing to clean up, not even after `kill -9`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use rustix::process::{Signal, getegid, geteuid, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::wait_until;
use crate::Failure;

/// Each host's end of the cable.
const INTERFACE: &str = "veth0";

#[derive(Debug)]
pub struct Host {
    /// It has none if it is the host that the command runs on.
    namespace: Option<File>,
    pub interface: &'static str,
    pub address: Ipv4Addr,
}

impl Host {
    /// Two hosts, joined by a veth pair. The process must still have only one thread.
    ///
    /// Where it may make no namespace, both are this host's loopback interface.
    pub fn pair() -> Result<[Self; 2], Failure> {
        let Ok([near, far]) =
            gain_privilege().and_then(|()| Ok([new_namespace()?, new_namespace()?]))
        else {
            return Ok([(); 2].map(|()| Self {
                namespace: None,
                interface: "lo",
                address: Ipv4Addr::LOCALHOST,
            }));
        };
        let there = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
        let hosts = [(near, 1), (far, 2)].map(|(namespace, number)| Self {
            namespace: Some(namespace),
            interface: INTERFACE,
            address: Ipv4Addr::new(192, 0, 2, number),
        });
        hosts[0]
            .ip(&format!("link add {INTERFACE} type veth peer name {INTERFACE} netns {there}"))?;
        for host in &hosts {
            host.ip(&format!("address add {}/24 dev {INTERFACE}", host.address))?;
            host.ip(&format!("link set {INTERFACE} up"))?;
        }
        for host in &hosts {
            let query = format!("link show {INTERFACE}");
            wait_until("the veth pair to come up", || Ok(host.ip(&query)?.contains("state UP")))?;
        }
        Ok(hosts)
    }

    /// Runs `work` on this host. The sockets and threads that it makes stay there.
    pub fn enter<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send,
    ) -> Result<T, Failure> {
        on_a_thread(|| {
            join(self.namespace.as_ref())?;
            work()
        })
    }

    /// A command for this host. It dies with the thread that starts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> io::Result<Command> {
        let (namespace, parent) =
            (self.namespace.as_ref().map(File::try_clone).transpose()?, getpid());
        let enter = move || {
            join(namespace.as_ref())?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        };
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(enter) };
        Ok(command)
    }

    fn ip(&self, arguments: &str) -> Result<String, Failure> {
        let output = self.command("ip")?.args(arguments.split(' ')).output();
        let output = output.map_err(|error| format!("cannot run ip: {error}; install iproute2"))?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(format!("`ip {arguments}` failed: {:?}", complaint.trim()).into());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Becomes root of a new user namespace, unless we can make network namespaces as we are.
fn gain_privilege() -> io::Result<()> {
    if unshare_network().is_ok() {
        return Ok(());
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))
}

fn new_namespace() -> io::Result<File> {
    on_a_thread(|| unshare_network().and_then(|()| File::open("/proc/thread-self/ns/net")))
}

fn join(namespace: Option<&File>) -> rustix::io::Result<()> {
    namespace.map_or(Ok(()), |namespace| move_into_link_name_space(namespace.as_fd(), None))
}

fn unshare_network() -> io::Result<()> {
    // SAFETY: the descriptor table is not unshared.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?)
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
