//! Lets AddressSanitizer's runtime start although this library is ahead of it.
//!
//! The runtime insists on being first, lest another library take `malloc` from it. This one defines
//! no allocator, and passes what it does define on to the runtime.

use std::ffi::c_char;

/// `ASAN_OPTIONS` adds to these. A program's own definition replaces them, so `rfx run` sets the
/// same option in that variable too.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
