//! The transport's tests: scripted scenarios, and a seeded simulation against three requesters.

mod harness;
mod peers;
mod scenarios;
mod sim;
