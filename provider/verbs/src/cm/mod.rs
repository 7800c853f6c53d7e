//! The kernel's side of `/dev/infiniband/rdma_cm`, for the stock librdmacm.
//!
//! [`hooks`] takes over that library's calls on the device. Each `write` is one of the
//! [`commands`], which act on a [`table`] of channels and IDs. An ID whose address belongs to one
//! of the kernel's devices goes on to the [`kernel`].

mod choice;
mod commands;
mod context;
mod convert;
mod events;
mod file;
pub mod hooks;
mod kernel;
mod message;
mod table;
