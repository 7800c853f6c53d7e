//! A thread-local pointer that is reached through a TLS descriptor.
//!
//! In a shared library, Rust reaches a thread-local by a call of `__tls_get_addr`, around which the
//! caller has to save its registers. A descriptor's function keeps them. It is two instructions if the
//! library was loaded at the start, and some more after `dlopen`. AArch64 has descriptors by default.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .tbss.rfx_usermem_thread, \"awT\", @nobits",
    ".globl rfx_usermem_thread",
    ".hidden rfx_usermem_thread",
    ".type rfx_usermem_thread, @tls_object",
    ".size rfx_usermem_thread, 8",
    ".balign 8",
    "rfx_usermem_thread: .zero 8",
    ".popsection",
);

/// Runs an instruction with the pointer at `fs:[rax]`.
macro_rules! with_pointer {
    ($instruction:literal, $($operand:tt)*) => {
        asm!(
            "lea rax, [rip + rfx_usermem_thread@tlsdesc]",
            "call [rax + rfx_usermem_thread@tlscall]",
            $instruction,
            $($operand)*,
            // On a thread's first use, older versions of glibc fail to keep the vector registers.
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            out("xmm16") _, out("xmm17") _, out("xmm18") _, out("xmm19") _,
            out("xmm20") _, out("xmm21") _, out("xmm22") _, out("xmm23") _,
            out("xmm24") _, out("xmm25") _, out("xmm26") _, out("xmm27") _,
            out("xmm28") _, out("xmm29") _, out("xmm30") _, out("xmm31") _,
            out("k1") _, out("k2") _, out("k3") _, out("k4") _, out("k5") _, out("k6") _, out("k7") _,
            out("k0") _,
        )
    };
}

/// What this thread last gave to [`set_thread_pointer`], or null.
#[inline(always)]
pub fn thread_pointer() -> *const () {
    let pointer;
    // SAFETY: this is the ABI's sequence, and the word is this thread's.
    unsafe { with_pointer!("mov rax, fs:[rax]", out("rax") pointer) };
    pointer
}

pub fn set_thread_pointer(pointer: *const ()) {
    // SAFETY: as in `thread_pointer`.
    unsafe { with_pointer!("mov fs:[rax], rdi", in("rdi") pointer.expose_provenance(), out("rax") _) };
}
