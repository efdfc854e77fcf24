//! Reading the fields of a command.

use std::ops::Range;

/// A big-endian field.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[derive(Clone, Copy)]
pub struct Cdb(pub [u8; 16]);

impl Cdb {
    pub fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub fn action(&self) -> u8 {
        self.0[1] & 0x1f
    }

    pub fn has(&self, byte: usize, mask: u8) -> bool {
        self.0[byte] & mask != 0
    }

    pub fn number(&self, bytes: Range<usize>) -> u64 {
        number(&self.0[bytes])
    }

    pub fn length(&self) -> usize {
        length_of(self.opcode())
    }

    /// The first sector and the count, where a command of this length usually has them.
    pub fn span(&self) -> (u64, u64) {
        match self.length() {
            6 => (self.number(1..4) & 0x1f_ffff, u64::from(self.0[4].wrapping_sub(1)) + 1),
            10 => (self.number(2..6), self.number(7..9)),
            12 => (self.number(2..6), self.number(6..10)),
            _ => (self.number(2..10), self.number(10..14)),
        }
    }

    /// The allocation length or the length of the parameter list, where it usually is.
    pub fn data_bytes(&self) -> u64 {
        if self.length() == 6 { self.0[4].into() } else { self.span().1 }
    }
}

pub fn length_of(opcode: u8) -> usize {
    match opcode >> 5 {
        0 => 6,
        1 | 2 => 10,
        5 => 12,
        _ => 16,
    }
}
