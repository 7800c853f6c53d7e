//! A typed assembler for the few BPF instructions that steering needs (RFC 9669).

use std::os::fd::{AsRawFd, BorrowedFd};

const CLASS_LD: u8 = 0x00;
const CLASS_LDX: u8 = 0x01;
const CLASS_ST: u8 = 0x02;
const CLASS_ALU: u8 = 0x04;
const CLASS_JMP: u8 = 0x05;
const CLASS_JMP32: u8 = 0x06;
const CLASS_ALU64: u8 = 0x07;

const MODE_IMM64: u8 = 0x18;
const MODE_MEM: u8 = 0x60;
const SOURCE_REG: u8 = 0x08;

const OP_ADD: u8 = 0x00;
const OP_OR: u8 = 0x40;
const OP_AND: u8 = 0x50;
const OP_SHIFT_LEFT: u8 = 0x60;
const OP_MOV: u8 = 0xb0;
const OP_TO_BIG_ENDIAN: u8 = 0xd8;
const OP_GOTO: u8 = 0x00;
const OP_CALL: u8 = 0x80;
const OP_EXIT: u8 = 0x90;

/// In the source field of a 64-bit load: the immediate is a map's descriptor.
const PSEUDO_MAP_FD: u8 = 1;

/// R0 holds results; R1 to R5 hold arguments and do not survive a call. R6 and R7 do.
#[derive(Clone, Copy, Debug)]
pub enum Reg {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    /// The end of the stack.
    Frame = 10,
}

/// The width of a load or store.
#[derive(Clone, Copy, Debug)]
pub enum Size {
    U8 = 0x10,
    U16 = 0x08,
    U32 = 0x00,
    U64 = 0x18,
}

/// An unsigned comparison.
#[derive(Clone, Copy, Debug)]
pub enum Cond {
    Eq = 0x10,
    Above = 0x20,
    Ne = 0x50,
    Below = 0xa0,
}

/// A kernel function that programs may call.
#[derive(Clone, Copy, Debug)]
pub enum Helper {
    TailCall = 12,
    RedirectMap = 51,
    FrameLength = 188,
    LoadBytes = 189,
}

/// The kernel's `struct bpf_insn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Insn {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A jump target, which may be used before it is placed.
#[derive(Clone, Copy, Debug)]
pub struct Label(usize);

/// A jump does not fit its 16-bit offset.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong;

#[derive(Debug, Default)]
pub struct Assembler {
    code: Vec<Insn>,
    /// Where each label was placed.
    labels: Vec<Option<usize>>,
    /// The instructions whose offsets `finish` fills in.
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Makes `label` stand for the next instruction.
    pub fn place(&mut self, label: Label) {
        let earlier = self.labels[label.0].replace(self.code.len());
        assert!(earlier.is_none(), "{label:?} is placed twice");
    }

    /// `dst = value`
    pub fn set(&mut self, dst: Reg, value: i32) {
        self.emit(CLASS_ALU64 | OP_MOV, dst as u8, 0, 0, value);
    }

    /// `dst = src`
    pub fn copy(&mut self, dst: Reg, src: Reg) {
        self.emit(CLASS_ALU64 | OP_MOV | SOURCE_REG, dst as u8, src as u8, 0, 0);
    }

    /// `dst += value`
    pub fn add(&mut self, dst: Reg, value: i32) {
        self.emit(CLASS_ALU64 | OP_ADD, dst as u8, 0, 0, value);
    }

    /// `dst &= mask`
    pub fn and(&mut self, dst: Reg, mask: i32) {
        self.emit(CLASS_ALU64 | OP_AND, dst as u8, 0, 0, mask);
    }

    /// `dst = dst << 8 | byte`
    pub fn append_byte(&mut self, dst: Reg, byte: Reg) {
        self.emit(CLASS_ALU64 | OP_SHIFT_LEFT, dst as u8, 0, 0, 8);
        self.emit(CLASS_ALU64 | OP_OR | SOURCE_REG, dst as u8, byte as u8, 0, 0);
    }

    /// Swaps the low 32 bits of `dst` between network and host byte order.
    pub fn swap_u32(&mut self, dst: Reg) {
        self.emit(CLASS_ALU | OP_TO_BIG_ENDIAN, dst as u8, 0, 0, 32);
    }

    /// `dst = *(base + offset)`, in host byte order.
    pub fn load(&mut self, size: Size, dst: Reg, base: Reg, offset: i16) {
        self.emit(CLASS_LDX | MODE_MEM | size as u8, dst as u8, base as u8, offset, 0);
    }

    /// `*(base + offset) = 0`
    pub fn clear(&mut self, size: Size, base: Reg, offset: i16) {
        self.emit(CLASS_ST | MODE_MEM | size as u8, base as u8, 0, offset, 0);
    }

    /// `dst = map`. The descriptor must stay open until the program is loaded.
    pub fn load_map(&mut self, dst: Reg, map: BorrowedFd<'_>) {
        self.emit(CLASS_LD | MODE_IMM64, dst as u8, PSEUDO_MAP_FD, 0, map.as_raw_fd());
        self.emit(0, 0, 0, 0, 0);
    }

    pub fn jump(&mut self, target: Label) {
        self.emit_jump(CLASS_JMP | OP_GOTO, 0, 0, 0, target);
    }

    /// Compares the low 32 bits: a 64-bit comparison would sign-extend `value`.
    pub fn jump_if(&mut self, reg: Reg, cond: Cond, value: u32, target: Label) {
        self.emit_jump(CLASS_JMP32 | cond as u8, reg as u8, 0, value.cast_signed(), target);
    }

    /// Compares all 64 bits, so that the verifier learns the bounds of a length.
    pub fn jump_if_wide(&mut self, reg: Reg, cond: Cond, value: i32, target: Label) {
        self.emit_jump(CLASS_JMP | cond as u8, reg as u8, 0, value, target);
    }

    /// Compares all 64 bits, as pointers need.
    pub fn jump_if_reg(&mut self, left: Reg, cond: Cond, right: Reg, target: Label) {
        self.emit_jump(CLASS_JMP | cond as u8 | SOURCE_REG, left as u8, right as u8, 0, target);
    }

    pub fn call(&mut self, helper: Helper) {
        self.emit(CLASS_JMP | OP_CALL, 0, 0, 0, helper as i32);
    }

    /// Returns R0.
    pub fn exit(&mut self) {
        self.emit(CLASS_JMP | OP_EXIT, 0, 0, 0, 0);
    }

    /// Resolves the jumps.
    pub fn finish(mut self) -> Result<Vec<Insn>, TooLong> {
        for (at, label) in self.jumps {
            let target = self.labels[label.0].expect("every label that is used is placed");
            let distance = target.cast_signed() - (at + 1).cast_signed();
            self.code[at].offset = distance.try_into().map_err(|_| TooLong)?;
        }
        Ok(self.code)
    }

    fn emit_jump(&mut self, opcode: u8, dst: u8, src: u8, immediate: i32, target: Label) {
        self.jumps.push((self.code.len(), target));
        self.emit(opcode, dst, src, 0, immediate);
    }

    fn emit(&mut self, opcode: u8, dst: u8, src: u8, offset: i16, immediate: i32) {
        // The two registers are C bit fields, whose order follows the host's.
        let registers = if cfg!(target_endian = "big") { dst << 4 | src } else { src << 4 | dst };
        self.code.push(Insn { opcode, registers, offset, immediate });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jumps_count_from_the_next_instruction() {
        let mut asm = Assembler::default();
        let (top, end) = (asm.label(), asm.label());
        asm.place(top);
        asm.jump_if(Reg::R1, Cond::Eq, 0, end);
        asm.add(Reg::R1, -1);
        asm.jump(top);
        asm.place(end);
        asm.exit();
        let offsets: Vec<_> = asm.finish().unwrap().iter().map(|insn| insn.offset).collect();
        assert_eq!(offsets, [2, 0, -3, 0]);
    }

    #[test]
    fn a_jump_out_of_reach_is_refused() {
        let mut asm = Assembler::default();
        let end = asm.label();
        asm.jump(end);
        for _ in 0..=i16::MAX {
            asm.set(Reg::R0, 0);
        }
        asm.place(end);
        assert_eq!(asm.finish(), Err(TooLong));
    }
}
