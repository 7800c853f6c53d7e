//! AArch64.

use std::arch::{asm, naked_asm};
use std::cell::Cell;
use std::ffi::c_long;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::calls;

/// How far a `b` goes.
pub const REACH: usize = 1 << 27;
pub const STUB_LEN: usize = 48;
/// The kernel has its own code through which a handler returns.
pub const RESTORER: Option<unsafe extern "C" fn()> = None;

const SVC: u32 = 0xd400_0001;
const BRANCH: u32 = 0x1400_0000;
/// The most instructions from the one that loads a call's number to the call.
const MAX_RUN: usize = 10;

unsafe extern "C" {
    /// Makes processors fetch the instructions that have been stored in a range.
    fn __clear_cache(start: usize, end: usize);
}

/// Makes a system call past the C library and every hook. An error comes back as a negated `errno`.
///
/// # Safety
///
/// As for that system call.
pub unsafe fn system_call(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the kernel's calling convention, and the caller's promise.
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

thread_local! {
    static THREAD_POINTER: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

/// What this thread last gave to [`set_thread_pointer`], or null.
#[inline(always)]
pub fn thread_pointer() -> *const () {
    THREAD_POINTER.get()
}

pub fn set_thread_pointer(pointer: *const ()) {
    THREAD_POINTER.set(pointer);
}

/// Where a thread goes on after a fault: its `pc`, `sp`, `x19` and `x29`.
#[derive(Default)]
#[repr(C)]
pub struct Checkpoint([AtomicU64; 4]);

impl Checkpoint {
    /// Calls `function`. After [`Self::resume`], it seems to have returned.
    ///
    /// # Safety
    ///
    /// No other thread uses this checkpoint, and `function` may be abandoned.
    #[inline(always)]
    pub unsafe fn call<T>(&self, function: extern "C" fn(&mut T), argument: &mut T) {
        // SAFETY: every register is either saved here or declared as overwritten.
        unsafe {
            asm!(
                "adr x3, 2f",
                "mov x4, sp",
                "stp x3, x4, [x1]",
                "stp x19, x29, [x1, 16]",
                "blr x2",
                "2:",
                in("x0") argument, in("x1") self, in("x2") function,
                lateout("x20") _, lateout("x21") _, lateout("x22") _, lateout("x23") _,
                lateout("x24") _, lateout("x25") _, lateout("x26") _, lateout("x27") _,
                lateout("x28") _,
                clobber_abi("C"),
            );
        }
    }

    /// Makes a signal handler return to the checkpoint.
    pub fn resume(&self, context: &mut libc::ucontext_t) {
        let machine = &mut context.uc_mcontext;
        [machine.pc, machine.sp, machine.regs[19], machine.regs[29]] =
            self.0.each_ref().map(|saved| saved.load(Relaxed));
    }
}

/// A system call instruction, which may be changed into a branch while other threads run it.
#[derive(Debug)]
pub struct Site {
    /// `None` in the C library's `syscall`, which makes any call.
    pub number: Option<c_long>,
    address: usize,
}

/// The system calls in `code` that can be diverted.
pub fn sites(code: &[u8]) -> Vec<Site> {
    let (words, _) = code.as_chunks::<4>();
    let site_at = |index: usize| {
        let before =
            words[..index].iter().rev().take(MAX_RUN).map(|&word| u32::from_le_bytes(word));
        let number = before.take_while(|&word| word != SVC).find_map(number_of)?;
        Some(Site { number, address: words[index].as_ptr().addr() })
    };
    (0..words.len())
        .filter(|&index| words[index] == SVC.to_le_bytes())
        .filter_map(site_at)
        .collect()
}

/// Recognises an instruction that loads a call's number.
fn number_of(instruction: u32) -> Option<Option<c_long>> {
    match instruction {
        // mov w8, w0: `syscall` takes the number from its first argument.
        0x2a00_03e8 => Some(None),
        // mov x8, imm16
        _ if instruction & 0xffe0_001f == 0xd280_0008 => {
            Some(Some((instruction >> 5 & 0xffff).into()))
        }
        _ => None,
    }
}

/// Makes a client request. Without Valgrind, or a tool that knows the request, the answer is 0.
///
/// # Safety
///
/// The arguments suit the request.
pub unsafe fn valgrind_request(code: usize, [a, b, c]: [usize; 3]) -> usize {
    let (request, mut answer) = ([code, a, b, c, 0, 0], 0);
    // SAFETY: these instructions, by which Valgrind knows a request, change nothing without it.
    unsafe {
        asm!(
            "ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") &raw const request,
            inout("x3") answer,
            options(nostack),
        );
    }
    answer
}

/// Whether a function starts with a jump, as those do that another library has hooked.
pub fn is_jump(entry: [u8; 24]) -> bool {
    // br, after the instructions that load its register
    entry.as_chunks().0.iter().any(|&word| u32::from_le_bytes(word) & 0xffff_fc1f == 0xd61f_0000)
}

impl Site {
    /// # Safety
    ///
    /// [`STUB_LEN`] bytes at `at` are writable, and within reach of the site.
    pub unsafe fn write_stub(&self, at: usize) {
        // ldp x16, x30, [sp], 16
        const POP: u32 = 0xa8c1_7bf0;
        let back_from = |index: usize| branch(at + 4 * index, self.address + 4);
        let hook = enter_hook as *const () as usize;
        let stub: [u32; STUB_LEN / 4] = [
            0xa9bf_7bf0, // stp x16, x30, [sp, -16]!
            0x5800_0130, // ldr x16, the address at the end
            0xd63f_0200, // blr x16
            0xb500_0090, // cbnz x16, the second POP
            POP,
            SVC,
            back_from(6),
            POP,
            back_from(8),
            0,
            hook as u32,
            (hook >> 32) as u32,
        ];
        // SAFETY: the caller's promise.
        unsafe {
            (at as *mut [u32; STUB_LEN / 4]).write(stub);
            __clear_cache(at, at + STUB_LEN);
        }
    }

    /// # Safety
    ///
    /// The site is writable, and its stub is at `stub`.
    pub unsafe fn jump_to(&self, stub: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            AtomicU32::from_ptr(self.address as _).store(branch(self.address, stub), Relaxed);
            __clear_cache(self.address, self.address + 4);
        }
    }
}

fn branch(from: usize, to: usize) -> u32 {
    BRANCH | (to.wrapping_sub(from) >> 2) as u32 & 0x03ff_ffff
}

/// Calls the hook with a system call's registers as a [`calls::Call`], and keeps all that the kernel
/// would keep but `x16` and `x30`. If the hook answers the call, `x16` is 1 and `x0` has the result.
/// If not, `x16` is 0.
#[unsafe(naked)]
unsafe extern "C" fn enter_hook() {
    naked_asm!(
        // bti c
        "hint 34",
        "lsr x16, x8, {number_bits}",
        "cbnz x16, 2f",
        "adrp x16, {is_hooked}",
        "add x16, x16, :lo12:{is_hooked}",
        "ldrb w16, [x16, x8]",
        "cbz x16, 2f",
        "sub sp, sp, 176 + 512",
        "stp x8, x0, [sp]; stp x1, x2, [sp, 16]; stp x3, x4, [sp, 32]; stp x5, x0, [sp, 48]",
        "stp x6, x7, [sp, 64]; stp x9, x10, [sp, 80]; stp x11, x12, [sp, 96]",
        "stp x13, x14, [sp, 112]; stp x15, x17, [sp, 128]; stp x18, x30, [sp, 144]",
        "mrs x16, nzcv; str x16, [sp, 160]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [sp, 176 + 16 * \\n]",
        ".endr",
        "mov x0, sp",
        "bl {hook}",
        "and x16, x0, 1",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [sp, 176 + 16 * \\n]",
        ".endr",
        "ldr x0, [sp, 160]; msr nzcv, x0",
        // The result starts out as the first argument, so `x0` is right either way.
        "ldr x8, [sp]; ldp x1, x2, [sp, 16]; ldp x3, x4, [sp, 32]; ldp x5, x0, [sp, 48]",
        "ldp x6, x7, [sp, 64]; ldp x9, x10, [sp, 80]; ldp x11, x12, [sp, 96]",
        "ldp x13, x14, [sp, 112]; ldp x15, x17, [sp, 128]; ldp x18, x30, [sp, 144]",
        "add sp, sp, 176 + 512",
        "ret",
        "2: mov x16, 0",
        "ret",
        number_bits = const size_of_val(&calls::IS_HOOKED).ilog2(),
        is_hooked = sym calls::IS_HOOKED,
        hook = sym calls::hook,
    )
}
