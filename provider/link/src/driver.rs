//! Which driver an interface has.

use crate::{Interface, sys};

/// What `ethtool -i` shows. What the driver does not tell is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Driver {
    pub name: String,
    pub version: String,
    pub firmware: String,
}

impl Interface {
    pub fn driver(&self) -> Option<Driver> {
        let [name, version, firmware] = sys::driver_strings(&self.name)?;
        Some(Driver { name, version, firmware })
    }
}
