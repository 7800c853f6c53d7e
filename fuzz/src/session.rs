//! A message sender and its receiver, in the transport's simulation, with the input for its choices.

#[path = "../../provider/transport/tests/sessions/world.rs"]
mod world;

use rfx_wire::session::{Greeting, Welcome};

pub use self::world::Depth;
use crate::Input;

pub fn run(bytes: &[u8]) -> Depth {
    if let Some(greeting) = Greeting::parse(bytes) {
        assert!(bytes.starts_with(&greeting.encode()));
    }
    if let Some(welcome) = Welcome::parse(bytes) {
        assert!(bytes.starts_with(&welcome.encode()));
    }
    let mut input = Input::new(bytes);
    world::run(bytes.len() / 2, &mut |n| usize::from(input.byte()) % n)
}
