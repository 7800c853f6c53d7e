//! What is off the data path: connection management, multicast groups, and following the network.

mod black_hole;
pub(crate) mod cm;
pub(crate) mod echo;
mod groups;
mod monitor;
mod removal;

pub(crate) use self::cm::Qp1;
pub(crate) use self::echo::Echoes;
pub(crate) use self::groups::Groups;
pub(crate) use self::monitor::Monitor;
