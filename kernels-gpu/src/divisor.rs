//! Division by a number that the host knows, and by one that it does not.

/// Divides numbers under 2^31 by a multiplication.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Divisor {
    pub value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is from 1 to 2^30.
    pub fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value, multiplier: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }

    #[inline]
    pub(crate) fn divide(self, dividend: u32) -> u32 {
        ((dividend as u64 * self.multiplier as u64) >> self.shift) as u32
    }
}

/// Quotient and remainder, without the panic path that would cost registers. A divisor of 0 counts as 1.
#[inline]
pub(crate) fn divide(dividend: u32, divisor: u32) -> (u32, u32) {
    (dividend / divisor.max(1), dividend % divisor.max(1))
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_divisor_is_exact_around_every_kind_of_multiple() {
        for value in (1..300).chain([1000, 65_537, (1 << 30) - 1, 1 << 30]) {
            let top = (1 << 31) / value * value;
            for dividend in [0, value - 1, value, value + 1, top - 1, top.min(i32::MAX as u32), i32::MAX as u32] {
                assert_eq!(Divisor::new(value).divide(dividend), dividend / value, "{dividend} / {value}");
            }
        }
    }
}
