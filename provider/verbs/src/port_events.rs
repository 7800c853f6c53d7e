//! A port's events, which every context on the device gets.

use std::ptr;
use std::sync::{Arc, Weak};

use rfx_link::sync::Mutex;
use rfx_rnic::{Device, PortEvent};

use crate::abi::verbs::{
    IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR,
};
use crate::boundary::warn;
use crate::events::{EventQueue, EventSource};

#[derive(Clone, Default)]
pub struct Audience(Arc<Mutex<Vec<Weak<EventSource>>>>);

impl Audience {
    pub fn of(device: &Device) -> Self {
        let audience = Self::default();
        let shared = audience.clone();
        device.on_event(move |_, event| shared.tell(event));
        audience
    }

    /// `queue` gets the events for as long as the result is kept.
    pub fn join(&self, queue: Arc<EventQueue>) -> Arc<EventSource> {
        // Where other events have their object, these have the port's number.
        let source = EventSource::new(queue, ptr::without_provenance_mut::<()>(1));
        let mut sources = self.0.lock();
        sources.retain(|source| source.strong_count() > 0);
        sources.push(Arc::downgrade(&source));
        source
    }

    /// Whether the two are those of one device.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn tell(&self, event: PortEvent) {
        let code = match event {
            PortEvent::Up => IBV_EVENT_PORT_ACTIVE,
            PortEvent::Down => IBV_EVENT_PORT_ERR,
            PortEvent::Removed => IBV_EVENT_DEVICE_FATAL,
            PortEvent::GidsChanged => IBV_EVENT_GID_CHANGE,
            PortEvent::Warning(line) => return warn(line),
            _ => return,
        };
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|source| source.raise(code));
    }
}
