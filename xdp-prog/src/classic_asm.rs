//! A small assembler for classic BPF.

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD,
    BPF_LEN, BPF_MOD, BPF_RET, BPF_RSH, BPF_W, sock_filter,
};

use crate::layout::*;

/// Conditions test what was last loaded.
#[derive(Default)]
pub struct Code(Vec<sock_filter>);

impl Code {
    pub fn finish(self) -> Vec<sock_filter> {
        self.0
    }

    pub fn load(&mut self, size: u32, offset: impl Into<i32>) -> &mut Self {
        self.emit(BPF_LD | BPF_ABS | size, offset.into().cast_unsigned())
    }

    pub fn and(&mut self, mask: impl Into<u32>) -> &mut Self {
        self.emit(BPF_ALU | BPF_AND, mask.into())
    }

    pub fn shift_right(&mut self, bits: u32) -> &mut Self {
        self.emit(BPF_ALU | BPF_RSH, bits)
    }

    pub fn modulo(&mut self, divisor: u32) -> &mut Self {
        self.emit(BPF_ALU | BPF_MOD, divisor)
    }

    /// Ends the program with what was last loaded.
    pub fn return_loaded(&mut self) {
        self.emit(BPF_RET | BPF_A, 0);
    }

    /// Ends the program with `result` if what was last loaded is `value`.
    pub fn return_if_equal(&mut self, value: u32, result: u32) {
        self.branch(BPF_JEQ, value, 0, 1).emit(BPF_RET, result);
    }

    pub fn keep(&mut self) {
        self.emit(BPF_RET, u32::MAX);
    }

    pub fn refuse(&mut self) {
        self.emit(BPF_RET, 0);
    }

    pub fn require(&mut self, value: impl Into<u32>) {
        self.branch(BPF_JEQ, value.into(), 1, 0).refuse();
    }

    pub fn if_equal(&mut self, value: impl Into<u32>, then: impl FnOnce(&mut Self)) {
        self.branch(BPF_JEQ, value.into(), 1, 0).skip(then);
    }

    pub fn unless_equal(&mut self, value: u32, then: impl FnOnce(&mut Self)) {
        self.branch(BPF_JEQ, value, 0, 1).skip(then);
    }

    /// Loads the word at `if_above` if what was last loaded exceeds `value`, or else at `otherwise`.
    fn load_either(&mut self, value: u32, if_above: i16, otherwise: i16) -> &mut Self {
        self.branch(BPF_JGT, value, 0, 2).load(BPF_W, if_above);
        self.skip(|code| _ = code.load(BPF_W, otherwise));
        self
    }

    pub fn if_frame_reaches(&mut self, len: i16, then: impl FnOnce(&mut Self)) {
        self.emit(BPF_LD | BPF_W | BPF_LEN, 0).branch(BPF_JGE, len as u32, 1, 0).skip(then);
    }

    /// If the packet at `bth` is a hello, `then` starts with its addressee's QPN loaded.
    pub fn if_hello(&mut self, bth: i16, then: &dyn Fn(&mut Self)) {
        self.if_frame_reaches(bth + HELLO_STEERED_LEN, |code| {
            code.if_matches(bth, &HELLO, &|code| {
                code.load(BPF_W, bth + HELLO_OUTCOME).and(HELLO_OUTCOME_MASK);
                code.load_either(HELLO_ANSWER, bth + HELLO_FROM, bth + HELLO_TO);
                then(code.and(QPN_MASK));
            });
        });
    }

    /// The offsets of `patterns` count from `base`.
    fn if_matches(&mut self, base: i16, patterns: &[Pattern], then: &dyn Fn(&mut Self)) {
        let [first, rest @ ..] = patterns else { return then(self) };
        self.load(BPF_W, base + first.offset).and(first.mask);
        self.if_equal(first.value, |code| code.if_matches(base, rest, then));
    }

    /// Gives `verdict` if the frame has `bytes`, an even number of them, at `offset`.
    pub fn if_bytes(&mut self, offset: i16, bytes: &[u8], verdict: fn(&mut Self)) {
        let parts = bytes.chunks(4);
        for ((offset, part), later) in
            (offset..).step_by(4).zip(parts.clone()).zip((0..parts.len() as u8).rev())
        {
            let value = part.iter().fold(0, |value, &byte| value << 8 | u32::from(byte));
            self.load(if part.len() == 4 { BPF_W } else { BPF_H }, offset);
            self.branch(BPF_JEQ, value, 0, 2 * later + 1);
        }
        verdict(self);
    }

    /// A jump, and the block that it jumps over. A branch could cross only 255 instructions.
    fn skip(&mut self, block: impl FnOnce(&mut Self)) {
        let jump = self.0.len();
        block(self.emit(BPF_JMP | BPF_JA, 0));
        self.0[jump].k = (self.0.len() - jump - 1) as u32;
    }

    /// Skips `if_true` or `if_false` instructions.
    pub fn branch(&mut self, test: u32, k: u32, if_true: u8, if_false: u8) -> &mut Self {
        self.0.push(sock_filter { code: (BPF_JMP | test) as u16, jt: if_true, jf: if_false, k });
        self
    }

    fn emit(&mut self, code: u32, k: u32) -> &mut Self {
        self.0.push(sock_filter { code: code as u16, jt: 0, jf: 0, k });
        self
    }
}
