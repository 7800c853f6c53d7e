//! rfx as C programs see it: a provider for stock libibverbs, and the calls of `rfxdv.h`.
//!
//! This crate only translates between C and `rfx_rnic`. `files` and `netlink` show the device
//! to the process, `attach` gives libibverbs our `driver`, and there is a module for each kind of object.
//!
//! Every `unsafe extern "C"` function relies on the contract of its man page: objects are live and
//! were made by this provider, and pointers lead to what their types say.

mod abi;
mod address;
mod allocator;
mod attach;
mod boundary;
mod cm;
mod context;
mod context_files;
mod cq;
mod device;
mod domain;
mod driver;
mod dv;
mod events;
mod files;
mod fork;
mod held;
mod interpose;
mod leaving;
mod memory;
mod netlink;
mod objects;
mod on_demand;
mod port_events;
mod post;
mod qp;
mod query;
mod races;
mod srq;
mod xrc;
