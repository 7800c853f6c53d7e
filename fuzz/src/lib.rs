//! What the fuzz targets do with an input. Each panics on a fault, and otherwise says how deep
//! the input got, so that a test can tell when the seeds have stopped reaching something.

pub mod cm;
pub mod connection;
pub mod delivery;
pub mod frame;
pub mod reflection;
pub mod session;
pub mod staging;

/// An input that is read as choices. Past its end, each is the first.
struct Input<'a>(std::slice::Iter<'a, u8>);

impl<'a> Input<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.iter())
    }

    fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[usize::from(self.byte()) % N]
    }
}

/// Makes the calls that a device or a monitor can make at any time, even after a failure.
fn query_everything(qp: &rfx_transport::QueuePair) {
    std::hint::black_box((qp.would_gather(), qp.gauges(), qp.psns(), qp.awaiting_verdict()));
}
