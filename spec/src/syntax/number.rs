//! Numbers and their arithmetic. Nothing wraps, and nothing is rounded to a whole number.

use shardwright_formula::Binary;

/// Words that may stand where a number does.
pub(crate) const RESERVED: [&str; 5] = ["true", "false", "none", "auto", "default"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Whole(i64),
    Real(f64),
}

impl Number {
    pub fn real(self) -> f64 {
        match self {
            Number::Whole(whole) => whole as f64,
            Number::Real(real) => real,
        }
    }

    pub fn operator(symbol: char) -> Binary {
        match symbol {
            '+' => Binary::Add,
            '-' => Binary::Subtract,
            '*' => Binary::Multiply,
            _ => Binary::Divide,
        }
    }

    /// `None` if the result is not finite. A quotient is whole only if the division is exact.
    pub fn apply(self, operator: Binary, right: Number) -> Option<Number> {
        if let (Number::Whole(left), Number::Whole(right)) = (self, right) {
            match operator {
                Binary::Add => return left.checked_add(right).map(Number::Whole),
                Binary::Subtract => return left.checked_sub(right).map(Number::Whole),
                Binary::Multiply => return left.checked_mul(right).map(Number::Whole),
                Binary::Divide if left.checked_rem(right)? == 0 => {
                    return left.checked_div(right).map(Number::Whole);
                }
                Binary::Power if right >= 0 => {
                    return left.checked_pow(right.try_into().ok()?).map(Number::Whole);
                }
                Binary::Min => return Some(Number::Whole(left.min(right))),
                Binary::Max => return Some(Number::Whole(left.max(right))),
                Binary::Divide | Binary::Power | Binary::Below | Binary::AtMost | Binary::Equal => {}
            }
        }
        Some(operator.apply(self.real(), right.real())).filter(|real| real.is_finite()).map(Number::Real)
    }

    /// It, if it is whole and in the range; or what it must be.
    pub fn whole(self, least: u64, most: u64) -> Result<u64, String> {
        match self {
            Number::Whole(whole) => u64::try_from(whole)
                .ok()
                .filter(|whole| (least..=most).contains(whole))
                .ok_or_else(|| format!("from {least} to {most}, not {whole}")),
            Number::Real(real) => Err(format!("a whole number, not {real:?}")),
        }
    }

    /// The same for a real number, which kernels take as FP32.
    pub fn within(self, range: &str, holds: impl Fn(f64) -> bool) -> Result<f64, String> {
        match self.real() {
            real if !holds(real) => Err(format!("{range}, not {self}")),
            real if real != 0.0 && !(real as f32).is_normal() => {
                Err(format!("within the range of FP32, not {real:?}"))
            }
            real => Ok(real),
        }
    }
}

/// The shortest text that reads back as the same number.
impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Number::Whole(whole) => write!(f, "{whole}"),
            Number::Real(real) if real.fract() == 0.0 && real.abs() < 1e15 => write!(f, "{real}"),
            Number::Real(real) => write!(f, "{real:?}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Below,
    AtMost,
    Above,
    AtLeast,
}

impl Comparison {
    /// Each symbol comes before any that is its start.
    pub const ALL: [Self; 4] = [Self::AtMost, Self::Below, Self::AtLeast, Self::Above];

    pub fn holds(self, value: f64, limit: f64) -> bool {
        match self {
            Self::Below => value < limit,
            Self::AtMost => value <= limit,
            Self::Above => value > limit,
            Self::AtLeast => value >= limit,
        }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Below => "<",
            Self::AtMost => "<=",
            Self::Above => ">",
            Self::AtLeast => ">=",
        }
    }
}
