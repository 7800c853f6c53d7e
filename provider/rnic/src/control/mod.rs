//! What is off the data path: connection management, multicast groups, and following the network.

pub(crate) mod cm;
mod groups;
mod monitor;
mod probe;

pub(crate) use self::cm::Qp1;
pub(crate) use self::groups::Groups;
pub(crate) use self::monitor::Monitor;
