//! Compiles the manual's Rust. interop-tests/tests/manual.rs fails if a page that has some is missing here.

#[doc = include_str!("../../../README.md")]
struct Readme;

#[doc = include_str!("../../../docs/tutorial.md")]
struct Tutorial;

#[doc = include_str!("../../../docs/messages.md")]
struct Messages;

#[doc = include_str!("../../../docs/rust.md")]
struct Rust;
