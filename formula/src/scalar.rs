//! The scalar operations, and what each means.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unary {
    Negate,
    Abs,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Tanh,
    Sigmoid,
    /// The standard normal distribution function.
    NormalCdf,
    Sin,
    Cos,
    Floor,
    /// The same number, through which no gradient passes.
    Detach,
}

/// A comparison gives 1 or 0. `Min` and `Max` give NaN if either side is, and at a tie their gradient goes to the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Min,
    Max,
    Below,
    AtMost,
    Equal,
}

impl Unary {
    /// Those that a spec calls by name.
    pub const FUNCTIONS: [Unary; 13] = {
        use Unary::*;
        [Abs, Exp, Expm1, Log, Log1p, Sqrt, Tanh, Sigmoid, NormalCdf, Sin, Cos, Floor, Detach]
    };

    pub fn name(self) -> &'static str {
        match self {
            Unary::Negate => "negate",
            Unary::Abs => "abs",
            Unary::Exp => "exp",
            Unary::Expm1 => "expm1",
            Unary::Log => "log",
            Unary::Log1p => "log1p",
            Unary::Sqrt => "sqrt",
            Unary::Tanh => "tanh",
            Unary::Sigmoid => "sigmoid",
            Unary::NormalCdf => "normal_cdf",
            Unary::Sin => "sin",
            Unary::Cos => "cos",
            Unary::Floor => "floor",
            Unary::Detach => "detach",
        }
    }

    /// Through `libm`, so that constants are the same on every machine.
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Unary::Negate => -x,
            Unary::Abs => x.abs(),
            Unary::Exp => libm::exp(x),
            Unary::Expm1 => libm::expm1(x),
            Unary::Log => libm::log(x),
            Unary::Log1p => libm::log1p(x),
            Unary::Sqrt => x.sqrt(),
            Unary::Tanh => libm::tanh(x),
            Unary::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
            Unary::NormalCdf => 0.5 * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
            Unary::Sin => libm::sin(x),
            Unary::Cos => libm::cos(x),
            Unary::Floor => x.floor(),
            Unary::Detach => x,
        }
    }
}

impl Binary {
    /// An operator, or a function's name.
    pub fn symbol(self) -> &'static str {
        match self {
            Binary::Add => "+",
            Binary::Subtract => "-",
            Binary::Multiply => "*",
            Binary::Divide => "/",
            Binary::Power => "^",
            Binary::Min => "min",
            Binary::Max => "max",
            Binary::Below => "<",
            Binary::AtMost => "<=",
            Binary::Equal => "==",
        }
    }

    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Binary::Add => a + b,
            Binary::Subtract => a - b,
            Binary::Multiply => a * b,
            Binary::Divide => a / b,
            Binary::Power => libm::pow(a, b),
            Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::Below => f64::from(a < b),
            Binary::AtMost => f64::from(a <= b),
            Binary::Equal => f64::from(a == b),
        }
    }
}
