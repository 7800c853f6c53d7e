//! rfx on ordinary networks: routers, tags, several interfaces, and changes under live connections.

mod allowed;
mod changes;
mod end;
mod firewall;
mod interfaces;
mod marks;
mod narrow;
mod net;
mod ping;
mod removal;
mod roce_v1;
mod sources;
mod stateful;
mod stock;
mod unequal;
