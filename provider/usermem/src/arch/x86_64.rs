//! x86-64.

use std::arch::{asm, naked_asm};
use std::ffi::c_long;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::calls;

/// How far a jump of five bytes goes.
pub const REACH: usize = 1 << 31;
pub const STUB_LEN: usize = 80;
pub const RESTORER: Option<unsafe extern "C" fn()> = Some(return_from_signal);

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JUMP: u8 = 0xe9;
const JUMP_LEN: usize = 5;
/// The most bytes from the instruction that is replaced to the system call.
const MAX_RUN: usize = 24;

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
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

#[unsafe(naked)]
unsafe extern "C" fn return_from_signal() {
    naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn)
}

/// Where a thread goes on after a fault: its `rip`, `rsp`, `rbp` and `rbx`.
#[derive(Default)]
#[repr(C)]
pub struct Checkpoint([AtomicI64; 4]);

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
                "lea rax, [rip + 2f]",
                "mov [rsi], rax",
                "mov [rsi + 8], rsp",
                "mov [rsi + 16], rbp",
                "mov [rsi + 24], rbx",
                "call rdx",
                "2:",
                in("rdi") argument, in("rsi") self, in("rdx") function,
                lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
                clobber_abi("C"),
            );
        }
    }

    /// Makes a signal handler return to the checkpoint.
    pub fn resume(&self, context: &mut libc::ucontext_t) {
        let registers = [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP, libc::REG_RBX];
        for (register, saved) in registers.into_iter().zip(&self.0) {
            context.uc_mcontext.gregs[register as usize] = saved.load(Relaxed);
        }
    }
}

/// The instructions that lead up to a system call.
///
/// The first is as long as a jump, so no thread can be stopped in the middle of what is replaced.
#[derive(Debug, PartialEq, Eq)]
pub struct Site {
    /// `None` in the C library's `syscall`, which makes any call.
    pub number: Option<c_long>,
    /// From the first instruction up to the system call's own.
    run: Vec<u8>,
    address: usize,
}

/// The system calls in `code` that can be diverted.
pub fn sites(code: &[u8]) -> Vec<Site> {
    let site_before = |end: usize| {
        (JUMP_LEN..=MAX_RUN.min(end)).find_map(|len| {
            let (before, run) = code[..end].split_at(end - len);
            // `mov r8d, imm32` and `mov [base + disp8], imm32` can end in what looks like a run.
            if let [.., 0x41] | [.., 0xc7, 0x40..=0x47] | [.., 0xc7, 0x44, _] = before {
                return None;
            }
            Some(Site { number: number_of(run)?, run: run.to_vec(), address: run.as_ptr().addr() })
        })
    };
    memchr::memmem::find_iter(code, &SYSCALL).filter_map(site_before).collect()
}

/// Recognises a run that loads a call's number, and after that only moves values among registers.
fn number_of(run: &[u8]) -> Option<Option<c_long>> {
    let (register, number, mut rest) = match *run {
        // mov r9, [rsp + 8]: `syscall` fetches its last argument.
        [0x4c, 0x8b, 0x4c, 0x24, 0x08] => return Some(None),
        // mov r32, imm32
        [opcode @ 0xb8..=0xbf, low, high, 0, 0, ref rest @ ..] => {
            (opcode - 0xb8, u16::from_le_bytes([low, high]), rest)
        }
        _ => return None,
    };
    let mut in_eax = register == 0;
    while !rest.is_empty() {
        rest = match *rest {
            // mov eax, r32
            [0x89, operands, ref rest @ ..] if operands == 0xc0 | register << 3 => {
                in_eax = true;
                rest
            }
            // mov or xor between registers; arithmetic with a byte; mov r8d to r15d, imm32
            [0x89 | 0x31, 0xc1..=0xff, ref rest @ ..]
            | [0x40..=0x4f, 0x89 | 0x31, 0xc0..=0xff, ref rest @ ..]
            | [0x41, 0x83, 0xc0..=0xff, _, ref rest @ ..]
            | [0x41, 0xb8..=0xbf, _, _, _, _, ref rest @ ..] => rest,
            _ => return None,
        };
    }
    in_eax.then_some(Some(number.into()))
}

/// Whether a function starts with a jump, as those do that another library has hooked.
pub fn is_jump(entry: [u8; 24]) -> bool {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    // jmp rel32; jmp [rip + disp32]; mov rax or r11, imm64, for a jump through it
    let code = entry.strip_prefix(&ENDBR64).unwrap_or(&entry);
    matches!(code, [JUMP, ..] | [0xff, 0x25, ..] | [0x48, 0xb8, ..] | [0x49, 0xbb, ..])
}

impl Site {
    /// The stub ends by going back to the system call, so a thread blocks and takes signals where
    /// unwinders expect it.
    ///
    /// # Safety
    ///
    /// [`STUB_LEN`] bytes at `at` are writable, and within reach of the site.
    pub unsafe fn write_stub(&self, at: usize) {
        let system_call = self.address + self.run.len();
        let mut stub = self.run.clone();
        // lea rsp, [rsp - 128]: the function may keep values in the red zone.
        stub.extend([0x48, 0x8d, 0x64, 0x24, 0x80]);
        // mov r11, imm64; call r11
        stub.extend([0x49, 0xbb]);
        stub.extend((enter_hook as *const () as usize).to_le_bytes());
        stub.extend([0x41, 0xff, 0xd3]);
        // lea rsp, [rsp + 128]
        stub.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]);
        // jrcxz, over the jump that skips the system call
        stub.extend([0xe3, JUMP_LEN as u8]);
        stub.extend(jump(at + stub.len(), system_call + SYSCALL.len()));
        stub.extend(jump(at + stub.len(), system_call));
        stub.resize(STUB_LEN, 0);
        // SAFETY: the caller's promise.
        unsafe { (at as *mut u8).copy_from(stub.as_ptr(), STUB_LEN) };
    }

    /// # Safety
    ///
    /// The code around the site is writable, its stub is at `stub`, and signals are blocked.
    pub unsafe fn jump_to(&self, stub: usize) {
        const CACHE_LINE: usize = 64;
        const JUMP_TO_ITSELF: [u8; 2] = [0xeb, 0xfe];
        let jump = jump(self.address, stub);
        let in_first_line = CACHE_LINE - self.address % CACHE_LINE;
        // SAFETY: the caller's promise.
        unsafe {
            if in_first_line >= JUMP_LEN {
                store_whole(self.address, &jump);
            } else {
                // No store changes two lines at once, so other threads are held at the start.
                store_whole(self.address, &JUMP_TO_ITSELF);
                store_whole(self.address + 2, &jump[2..]);
                store_whole(self.address, &jump[..2]);
            }
        }
        tell_valgrind_of_new_code(self.address, JUMP_LEN);
    }
}

/// Valgrind would go on running its translation of the old code.
fn tell_valgrind_of_new_code(start: usize, len: usize) {
    const DISCARD_TRANSLATIONS: usize = 0x1002;
    // SAFETY: it touches no memory.
    unsafe { valgrind_request(DISCARD_TRANSLATIONS, [start, len, 0]) };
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
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") &raw const request,
            inout("rdx") answer,
            options(nostack),
        );
    }
    answer
}

fn jump(from: usize, to: usize) -> [u8; JUMP_LEN] {
    let [a, b, c, d] = (to.wrapping_sub(from + JUMP_LEN) as u32).to_le_bytes();
    [JUMP, a, b, c, d]
}

/// Changes up to 8 bytes with one store, which stays within a cache line if they do.
///
/// # Safety
///
/// They and the 7 bytes on each side are writable, and no one else changes those.
unsafe fn store_whole(at: usize, bytes: &[u8]) {
    let end = at + bytes.len();
    let start = at.min(end.next_multiple_of(64) - 8);
    // SAFETY: the caller's promise.
    unsafe {
        let mut word = (start as *const [u8; 8]).read();
        word[at - start..end - start].copy_from_slice(bytes);
        asm!("mov [{}], {}", "mfence", in(reg) start, in(reg) u64::from_le_bytes(word), options(nostack));
    }
}

/// Calls the hook with a system call's registers as a [`calls::Call`], and keeps all that the kernel
/// would keep. If the hook answers the call, `rcx` is 1 and `rax` has the result. If not, `rcx` is 0.
#[unsafe(naked)]
unsafe extern "C" fn enter_hook() {
    naked_asm!(
        "xor ecx, ecx",
        "cmp rax, {numbers}",
        "jae 2f",
        "lea r11, [rip + {is_hooked}]",
        "cmp byte ptr [r11 + rax], 0",
        "je 2f",
        "push rbp",
        "mov rbp, rsp",
        "push rax; push r9; push r8; push r10; push rdx; push rsi; push rdi; push rax",
        "mov rdi, rsp",
        "sub rsp, 512",
        "and rsp, -16",
        "fxsave64 [rsp]",
        "call {hook}",
        "fxrstor64 [rsp]",
        "movzx ecx, al",
        // The result starts out as the number, so `rax` is right either way.
        "lea rsp, [rbp - 56]",
        "pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop r9; pop rax",
        "pop rbp",
        "2: ret",
        numbers = const size_of_val(&calls::IS_HOOKED),
        is_hooked = sym calls::IS_HOOKED,
        hook = sym calls::hook,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_compilers_give_a_system_call_are_recognised() {
        let found = |run: &[u8]| {
            let code = [&[0x90; 4], run, &SYSCALL].concat();
            sites(&code).pop().map(|site| (site.number, site.run.len()))
        };
        assert_eq!(found(&[0xb8, 11, 0, 0, 0]), Some((Some(11), 5)));
        assert_eq!(found(&[0xb8, 9, 0, 0, 0, 0x41, 0x83, 0xca, 0x40]), Some((Some(9), 9)));
        let by_way_of_ecx = [0xb9, 13, 0, 0, 0, 0x41, 0xba, 8, 0, 0, 0, 0x89, 0xc8];
        assert_eq!(found(&by_way_of_ecx), Some((Some(13), 13)));
        assert_eq!(found(&[0x4c, 0x8b, 0x4c, 0x24, 0x08]), Some((None, 5)));
        // An argument is no number, and an address relative to `rip` cannot be moved to a stub.
        assert_eq!(found(&[0xbf, 11, 0, 0, 0]), None);
        assert_eq!(found(&[0x41, 0xb8, 11, 0, 0, 0]), None);
        assert_eq!(found(&[0xb8, 14, 0, 0, 0, 0x48, 0x8d, 0x35, 1, 2, 3, 4]), None);
    }
}
