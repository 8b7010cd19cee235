//! Mends a fault of NVIDIA's assembler, seen in CUDA 13.0 on Hopper.
//!
//! The assembler itself makes an instruction wait for its operands, by a count of cycles in each one before it. Where a
//! register is zeroed and then written under a predicate, as in `real ? index : 0`, it can count from the second write alone.
//! A warp that skips that write then reads the register before the zero arrives. Waiting longer is always safe.

/// The cycles until the zeros can be read by any instruction.
const LATENCY: u32 = 7;

/// One of 128 bits, as every card from Volta on has them.
#[derive(Clone, Copy)]
struct Instruction(u128);

impl Instruction {
    const STALL: u32 = 105;

    fn byte(self, at: u32) -> u8 {
        (self.0 >> (8 * at)) as u8
    }

    fn is_predicated(self) -> bool {
        self.byte(1) >> 4 != 7
    }

    fn stall(self) -> u32 {
        (self.0 >> Self::STALL) as u32 & 15
    }

    /// `CS2R pair, SRZ`, whatever its predicate and its waits.
    fn zeroes_a_pair(self) -> bool {
        self.0 & ((1 << Self::STALL) - 1) & !0xff_f000 == 0x1_ff00 << 64 | 0x805
    }

    /// Of four registers at most. This and `may_read` also take a constant for a register's number.
    fn may_write(self, pair: u8) -> bool {
        self.byte(2) / 2 == pair / 2 || self.byte(2) == pair / 4 * 4
    }

    fn may_read(self, pair: u8) -> bool {
        [3, 4, 8].into_iter().any(|at| self.byte(at) / 2 == pair / 2)
    }
}

/// A cubin's code starts on a multiple of 16 bytes.
pub fn mend(cubin: &mut [u8]) {
    let words = cubin.as_chunks_mut::<16>().0;
    for at in 0..words.len() {
        let zeroing = Instruction(u128::from_le_bytes(words[at]));
        if !zeroing.zeroes_a_pair() {
            continue;
        }
        let (pair, mut cycles, mut is_hidden) = (zeroing.byte(2), zeroing.stall().max(1), false);
        for next in words[at + 1..].iter().map(|&word| Instruction(u128::from_le_bytes(word))) {
            if cycles >= LATENCY || is_hidden && next.may_read(pair) {
                break;
            }
            is_hidden |= next.is_predicated() && next.may_write(pair);
            cycles += next.stall().max(1);
        }
        if is_hidden {
            words[at] = (zeroing.0 + (u128::from(LATENCY.saturating_sub(cycles)) << Instruction::STALL))
                .to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From a rotation that read its table at a stale index: `CS2R R18, SRZ`, `BSSY`, `@!P2 IMAD.WIDE R18, R12, 8, RZ` and
    /// `IADD3 R12, P2, R20, R18, RZ`, which follows the first by five cycles.
    const FAULTY: [u128; 4] = [
        0x000fe200_0001ff00_00000000_00127805,
        0x000fe200_03800000_000001e0_00007945,
        0x004fc600_078e02ff_00000008_0c12a825,
        0x000fc800_07f5e0ff_00000012_140c7210,
    ];

    fn mended(code: [u128; 4]) -> [u128; 4] {
        let mut bytes = code.map(u128::to_le_bytes);
        mend(bytes.as_flattened_mut());
        bytes.map(u128::from_le_bytes)
    }

    #[test]
    fn zeros_behind_a_predicated_write_are_waited_for() {
        let mut expected = FAULTY;
        expected[0] += 2 << Instruction::STALL;
        assert_eq!([mended(FAULTY), mended(expected)], [expected; 2]);
    }

    #[test]
    fn a_write_that_always_happens_needs_no_wait() {
        let mut code = FAULTY;
        code[2] = code[2] & !0xf000 | 0x7000;
        assert_eq!(mended(code), code);
    }
}
