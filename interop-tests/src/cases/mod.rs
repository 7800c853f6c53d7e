//! The interoperability cases. The same ones run against rfx, rxe guests and real hardware.

mod connection;
mod held;
mod held_lossy;
mod hold;
mod peer;
pub mod rxe_stall;
mod staged;
mod stock;
mod transfer;
mod verbs;

use std::any::Any;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{self, AssertUnwindSafe};
use std::{env, fmt, fs};

use connection::Role;
use hold::{Hold, Terms};
pub use peer::Device;

use crate::bed::{Bed, Ip};
use crate::scratch_dir;

/// Every case.
pub fn all() -> Vec<Case> {
    [transfer::cases, stock::cases, held::cases, held_lossy::cases, staged::cases]
        .iter()
        .flat_map(|f| f())
        .collect()
}

/// One thing to check on a [`Bed`].
pub struct Case {
    name: String,
    ip: Option<Ip>,
    needs_relay: bool,
    body: Box<dyn Fn(&Bed) + Send>,
}

impl Case {
    fn held(name: &str, terms: Terms, body: impl Fn(&mut Hold) + Send + 'static) -> Self {
        let body = Box::new(move |bed: &Bed| body(&mut Hold::open(bed, terms)));
        Self { name: format!("held::{name}"), ip: None, needs_relay: false, body }
    }

    fn with_relay(self) -> Self {
        Self { needs_relay: true, ..self }
    }

    /// A path such as `rfx_requests::ipv4::lossy::write`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why the case cannot run on `bed`, if it cannot.
    pub fn obstacle(&self, bed: &Bed) -> Option<&'static str> {
        match self.ip {
            _ if self.needs_relay && bed.relay.is_none() => {
                Some("no relay is there to lose frames")
            }
            Some(Ip::V4) if !bed.has(Ip::V4) => Some("a side has no IPv4 address"),
            Some(Ip::V6) if !bed.has(Ip::V6) => Some("a side has no IPv6 address"),
            _ => None,
        }
    }

    /// Runs the case. Its data, PSNs and losses follow from its name and `RFX_TEST_SEED`.
    pub fn run(&self, bed: &Bed) -> Result<(), String> {
        if let Some(obstacle) = self.obstacle(bed) {
            return Err(format!("cannot run: {obstacle}"));
        }
        let mut seed = DefaultHasher::new();
        (&self.name, env::var_os("RFX_TEST_SEED")).hash(&mut seed);
        fastrand::seed(seed.finish());
        bed.relay.iter().for_each(|relay| relay.reset());

        let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| (self.body)(bed))) else {
            return Ok(());
        };
        let mut report = panic_message(&*panic).to_owned();
        if let Some(relay) = &bed.relay {
            let path = scratch_dir("traces").join(self.name.replace("::", "-"));
            fs::write(&path, relay.trace()).expect("cannot save the trace");
            report += &format!("\nThe frames are listed in {}", path.display());
        }
        Err(report)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// What a caught panic said.
pub fn panic_message(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref().copied()).unwrap_or("it panicked")
}

/// The circumstances that each plain RC case runs under.
#[derive(Clone, Copy, Debug)]
struct Conditions {
    role: Role,
    ip: Ip,
    lossy: bool,
}

impl Conditions {
    fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for role in [Role::Requester, Role::Responder] {
            for ip in [Ip::V4, Ip::V6] {
                all.extend([false, true].map(|lossy| Self { role, ip, lossy }));
            }
        }
        all
    }

    fn case(self, name: &str, body: impl Fn(&Bed) + Send + 'static) -> Case {
        let role = if self.role == Role::Requester { "rfx_requests" } else { "rfx_responds" };
        let ip = if self.ip == Ip::V4 { "ipv4" } else { "ipv6" };
        let wire = if self.lossy { "lossy" } else { "clean" };
        let name = format!("{role}::{ip}::{wire}::{name}");
        Case { name, ip: Some(self.ip), needs_relay: self.lossy, body: Box::new(body) }
    }
}
