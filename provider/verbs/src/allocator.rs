//! The C library's allocator, looked up anew for each call.
//!
//! UCX can replace `malloc` and `free` in our import table while our threads run. Where the calls are
//! inlined, the compiler keeps `free` in a register across a later `malloc`, and so gives one
//! allocator's block to the other. Hence none of these functions may be inlined.

use std::alloc::{GlobalAlloc, Layout, System};

use rfx_usermem::checkers::sanitizers::never_leaked;

struct Imported;

#[global_allocator]
static ALLOCATOR: Imported = Imported;

// SAFETY: Each call goes to `System` unchanged.
unsafe impl GlobalAlloc for Imported {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: The caller's contract is the same.
        never_leaked(|| unsafe { System.alloc(layout) })
    }

    #[inline(never)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: The caller's contract is the same.
        never_leaked(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: The caller's contract is the same.
        never_leaked(|| unsafe { System.realloc(block, layout, size) })
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: The caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
