//! What the fuzz targets do with an input. Each panics on a fault, and otherwise says how deep
//! the input got, so that a test can tell when the seeds have stopped reaching something.

pub mod cm;
pub mod connection;
pub mod frame;
