//! A short copy that needs no checkpoint: it leaves the stack alone, so after a fault anywhere in
//! it, it can simply be made to return.

use std::arch::{asm, naked_asm};

/// The most bytes that [`copy_short`] takes before its last unit.
pub const SHORT: usize = 128;
/// The code is padded to this length, so that the fault handler knows where it ends.
const CODE_LEN: usize = 320;

/// Copies `len` bytes, and then a `unit` of 0, 1, 2, 4 or 8 more with one store. Returns true if
/// it has been [abandoned](abandon_short_copy).
///
/// # Safety
///
/// `len` is at most [`SHORT`]. The ranges do not overlap, and each is valid unless the fault handler
/// takes care of it.
#[inline(always)]
pub unsafe fn copy_short(to: *mut u8, from: *const u8, len: usize, unit: usize) -> bool {
    let has_failed: u8;
    // SAFETY: the caller's promise, and `code` changes only the registers that are named.
    unsafe {
        asm!(
            "call {code}",
            code = sym code,
            in("rdi") to, in("rsi") from, in("rdx") len, in("rcx") unit,
            out("al") has_failed, out("xmm0") _, out("xmm1") _,
        );
    }
    has_failed & 1 != 0
}

/// If a signal has interrupted a short copy, makes that fail once the handler returns.
pub fn abandon_short_copy(context: &mut libc::ucontext_t) -> bool {
    let next = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    let is_inside = (*next as usize).wrapping_sub(code as *const () as usize) < CODE_LEN;
    if is_inside {
        *next = fail as *const () as i64;
    }
    is_inside
}

#[unsafe(naked)]
unsafe extern "C" fn fail() {
    naked_asm!("mov eax, 1", "ret")
}

/// Each class of lengths is copied from both ends, in pieces that may overlap.
#[unsafe(naked)]
unsafe extern "C" fn code() {
    naked_asm!(
        "2: cmp edx, 32",
        "ja 3f",
        "cmp edx, 16",
        "jb 5f",
        "22: movups xmm0, [rsi]; movups xmm1, [rsi + rdx - 16]",
        "movups [rdi], xmm0; movups [rdi + rdx - 16], xmm1",
        // The last unit. The processor makes stores visible in order.
        "23: jrcxz 24f",
        "cmp ecx, 8",
        "jne 7f",
        "mov rax, [rsi + rdx]; mov [rdi + rdx], rax",
        "24: xor eax, eax",
        "ret",
        // From 33 bytes up
        "3: cmp edx, 64",
        "jbe 4f",
        "movups xmm0, [rsi + 32]; movups xmm1, [rsi + 48]",
        "movups [rdi + 32], xmm0; movups [rdi + 48], xmm1",
        "movups xmm0, [rsi + rdx - 64]; movups xmm1, [rsi + rdx - 48]",
        "movups [rdi + rdx - 64], xmm0; movups [rdi + rdx - 48], xmm1",
        "4: movups xmm0, [rsi + 16]; movups xmm1, [rsi + rdx - 32]",
        "movups [rdi + 16], xmm0; movups [rdi + rdx - 32], xmm1",
        "jmp 22b",
        // From 8 to 15
        "5: cmp edx, 8",
        "jb 6f",
        "mov rax, [rsi]; mov [rdi], rax",
        "mov rax, [rsi + rdx - 8]; mov [rdi + rdx - 8], rax",
        "jmp 23b",
        // From 4 to 7
        "6: cmp edx, 4",
        "jb 62f",
        "mov eax, [rsi]; mov [rdi], eax",
        "mov eax, [rsi + rdx - 4]; mov [rdi + rdx - 4], eax",
        "jmp 23b",
        // Up to 3
        "62: test edx, edx",
        "jz 23b",
        "mov al, [rsi]; mov [rdi], al",
        "cmp edx, 1",
        "je 23b",
        "mov ax, [rsi + rdx - 2]; mov [rdi + rdx - 2], ax",
        "jmp 23b",
        // A last unit of 1, 2 or 4
        "7: cmp ecx, 2",
        "jb 72f",
        "je 73f",
        "mov eax, [rsi + rdx]; mov [rdi + rdx], eax",
        "jmp 24b",
        "72: mov al, [rsi + rdx]; mov [rdi + rdx], al",
        "jmp 24b",
        "73: mov ax, [rsi + rdx]; mov [rdi + rdx], ax",
        "jmp 24b",
        ".org 2b + {len}, 0xcc",
        len = const CODE_LEN,
    )
}
