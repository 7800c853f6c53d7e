//! Registered memory, as the device reaches it.

#[cfg(feature = "corruption")]
mod corruption;
mod direct;
#[allow(unsafe_code)]
mod foreign;
mod parcels;
mod region;
mod spares;
mod stage;
mod table;

#[cfg(feature = "corruption")]
pub(crate) use self::corruption::Corrupter;
#[cfg(feature = "corruption")]
pub use self::corruption::Site;
pub(crate) use self::foreign::Foreign;
pub(crate) use self::parcels::Parcels;
pub(crate) use self::region::{Bytes, Region};
pub(crate) use self::stage::Stage;
pub use self::table::WindowType;
pub(crate) use self::table::{Place, Regions, User};
