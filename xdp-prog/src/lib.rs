//! The XDP program that steers RoCEv2 to rfx, and its loader.
//!
//! Stable Rust has no BPF target, so the program is assembled at run time, with the device's
//! addresses as constants. Load a [`Program`] for a [`Filter`], attach it, and put one AF_XDP
//! socket for each RX queue into its [`SocketMap`].

#![deny(unsafe_code)]

mod asm;
mod loader;
mod steer;
#[allow(unsafe_code)]
mod sys;

pub use loader::{Attachment, Mode, PROGRAM_NAME, Program, SocketMap, program_name};
pub use steer::{Filter, ROCE_PORT};
