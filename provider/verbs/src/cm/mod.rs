//! The kernel's side of `/dev/infiniband/rdma_cm`, for the stock librdmacm.
//!
//! [`hooks`] takes over that library's calls on the device. Each `write` is one of the
//! [`commands`], which act on a [`table`] of channels and IDs.

mod choice;
mod commands;
mod convert;
mod events;
pub mod hooks;
mod message;
mod table;
