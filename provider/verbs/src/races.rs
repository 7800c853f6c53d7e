//! What ThreadSanitizer is told about the program's calls.
//!
//! It sees nothing of a call but the order that it gives: what a thread did before it posted
//! precedes what any thread does after it has polled a completion.

use rfx_usermem::checkers::sanitizers::{acquire, release, unseen};

/// For a call that is neither a post nor a poll. It may both cause an event and report one.
#[inline]
pub fn call<T>(body: impl FnOnce() -> T) -> T {
    let result = post(body);
    acquire();
    result
}

pub fn post<T>(body: impl FnOnce() -> T) -> T {
    release();
    unseen(body)
}

/// An empty poll orders nothing, so that it hides no race of the program's.
pub fn poll<T>(body: impl FnOnce() -> T, has_found: impl FnOnce(&T) -> bool) -> T {
    let result = unseen(body);
    if has_found(&result) {
        acquire();
    }
    result
}

/// The address of a function of the data path, or under ThreadSanitizer that of a wrapper which
/// calls it through one of the functions above. Other programs so pay nothing.
macro_rules! entry {
    ($function:path, ($($argument:ident: $type:ty),*) $(-> $result:ty)?, $order:ident $(, $has_found:expr)?) => {{
        unsafe extern "C" fn wrapper($($argument: $type),*) $(-> $result)? {
            // SAFETY: the caller's own call.
            $crate::races::$order(|| unsafe { $function($($argument),*) } $(, $has_found)?)
        }
        match rfx_usermem::checkers::sanitizers::checks_threads() {
            true => wrapper as *const (),
            false => $function as *const (),
        }
    }};
}
pub(crate) use entry;
