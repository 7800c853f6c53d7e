//! A record: format 1, which docs/records.md describes. Fields may be added, and never changed.

use std::net::IpAddr;
use std::time::SystemTime;
use std::{env, process};

use rfx_link::Driver;
use rfx_link::descriptors::read_file;
use rfx_transport::Reason;
use serde::{Serialize, Serializer};

use super::Cause;
use super::trace::Header;
use crate::{Counters, sys};

/// What is known at the moment of a failure.
#[derive(Debug)]
pub(crate) struct Failure {
    pub cause: Cause,
    pub detail: Option<String>,
    pub time: SystemTime,
    pub core: Option<u32>,
    pub connection: Option<Connection>,
    pub packets: Vec<Header>,
    pub counters: Option<Counters>,
}

impl Failure {
    pub fn now(cause: Cause) -> Self {
        Self {
            cause,
            detail: None,
            time: SystemTime::now().max(SystemTime::UNIX_EPOCH),
            core: sys::current_core(),
            connection: None,
            packets: Vec::new(),
            counters: None,
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Connection {
    pub service: String,
    pub address: Option<IpAddr>,
    pub qpn: u32,
    pub peer: Option<IpAddr>,
    pub peer_qpn: Option<u32>,
}

/// The device that failed. Its host's name is that of the thread that opened it.
#[derive(Debug, Default, Clone, Serialize)]
pub(super) struct Nic {
    host: String,
    interface: Option<String>,
    link: Option<String>,
    driver: Option<String>,
    driver_version: Option<String>,
    firmware: Option<String>,
}

impl Nic {
    pub fn unknown() -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            ..Self::default()
        }
    }

    pub fn new(interface: &str, link: String, driver: Option<Driver>) -> Self {
        let Driver { name, version, firmware } = driver.unwrap_or_default();
        let told = |text: String| Some(text).filter(|text| !text.is_empty());
        Self {
            interface: Some(interface.into()),
            link: Some(link),
            driver: told(name),
            driver_version: told(version),
            firmware: told(firmware),
            ..Self::unknown()
        }
    }
}

/// The host and the process. Finding them out reads files.
#[derive(Debug, Serialize)]
pub(super) struct Machine {
    cpu: Option<String>,
    microcode: Option<String>,
    kernel: String,
    program: Option<String>,
    pid: u32,
    rfx: &'static str,
}

impl Machine {
    pub fn here() -> Self {
        let cpuinfo = read_file("/proc/cpuinfo").unwrap_or_default();
        let fact = |name: &str| {
            let mut facts = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            facts.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
        };
        Self {
            // Arm's kernels give numbers and no name.
            cpu: fact("model name")
                .or_else(|| Some(format!("{} {}", fact("CPU implementer")?, fact("CPU part")?))),
            microcode: fact("microcode"),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            program: env::current_exe()
                .ok()
                .and_then(|path| Some(path.file_name()?.to_string_lossy().into())),
            pid: process::id(),
            rfx: env!("CARGO_PKG_VERSION"),
        }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Record<'a> {
    rfx_record: u32,
    pub id: String,
    pub time: String,
    pub cause: &'static str,
    explanation: &'static str,
    reason: Option<&'static str>,
    reason_code: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<&'a str>,
    #[serde(flatten)]
    nic: &'a Nic,
    #[serde(flatten)]
    machine: &'a Machine,
    core: Option<u32>,
    connection: Option<&'a Connection>,
    packets: &'a [Header],
    #[serde(serialize_with = "those_above_zero")]
    counters: Option<&'a Counters>,
}

impl<'a> Record<'a> {
    pub fn new(failure: &'a Failure, machine: &'a Machine, nic: &'a Nic) -> Self {
        Self {
            rfx_record: 1,
            id: format!("{:08x}{:08x}", sys::random(), sys::random()),
            time: humantime::format_rfc3339_micros(failure.time).to_string(),
            cause: failure.cause.name,
            explanation: failure.cause.words,
            reason: failure.cause.reason_name(),
            reason_code: failure.cause.reason.map(Reason::code),
            detail: failure.detail.as_deref(),
            machine,
            core: failure.core,
            nic,
            connection: failure.connection.as_ref(),
            packets: &failure.packets,
            counters: failure.counters.as_ref(),
        }
    }
}

fn those_above_zero<S: Serializer>(counters: &Option<&Counters>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(counters.iter().flat_map(|all| all.iter()).filter(|&(_, value)| value > 0))
}
