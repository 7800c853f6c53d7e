//! The harness for testing rfx as its users run it: real programs on hosts of their own.
//!
//! ```no_run
//! use rfx_interop::{Pair, Run};
//!
//! let Pair { a, b } = Pair::new();
//! let mut server = a.rfx(&[], "ibv_rc_pingpong").args(["-g", "1"]).start();
//! server.wait_for_port(18515);
//! b.rfx(&[], "ibv_rc_pingpong").args(["-g", "1"]).arg(a.ipv4().to_string()).run();
//! server.succeed();
//! ```
//!
//! It needs root and a `cargo build --release`. Whatever is missing or goes wrong is a panic that
//! says so: no test passes because it could not run.

mod baseline;
pub mod bed;
mod build;
pub mod capture;
pub mod cases;
mod cm;
mod counters;
mod debian;
mod delay_line;
pub mod flows;
mod host;
mod net;
mod nobody;
mod process;
pub mod replicated_log;
mod switch;
mod sys;
mod tgt;
mod turn;
mod wait;

pub use baseline::{run_baseline, summarize_round_trips};
pub use build::{
    CProgram, librfx, release_dir, rfx_binary, scratch_dir, target_dir, workspace_dir,
};
pub use counters::{CounterFile, Counters};
pub use debian::Unpacked;
pub use delay_line::DelayLine;
pub use host::Host;
pub use net::{IFACE, Link, Pair};
pub use nobody::for_nobody;
pub use process::{Output, Process, Run};
pub use switch::Switch;
pub use sys::set_option;
pub use tgt::IserTarget;
pub use wait::{PATIENCE, wait_until};
