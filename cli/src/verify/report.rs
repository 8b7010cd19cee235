//! How far a step is from its reference, and whether that passes. NaN never does.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;
use shardwright_runtime::Step;

/// Below this share of the whole gradient's norm, a tensor holds only rounding: a key bias has a true gradient of
/// zero, for one. Its error is then taken relative to the whole.
const VANISHING: f64 = 1e-6;

/// L2 norms.
#[derive(Clone, Copy)]
pub struct Distance {
    difference: f64,
    reference: f64,
}

impl Distance {
    pub fn between(actual: &[f32], expected: &[f32]) -> Self {
        let (mut difference, mut reference) = (0.0, 0.0);
        for (&actual, &expected) in actual.iter().zip(expected) {
            difference += (f64::from(actual) - f64::from(expected)).powi(2);
            reference += f64::from(expected).powi(2);
        }
        Self { difference: difference.sqrt(), reference: reference.sqrt() }
    }
}

fn relative(difference: f64, reference: f64) -> f64 {
    if difference == 0.0 { 0.0 } else { difference.abs() / reference.abs() }
}

#[derive(Serialize)]
struct Gradient {
    name: String,
    error: f64,
    reference_norm: f64,
    vanishing: bool,
}

fn gradients(distances: Vec<(String, Distance)>) -> Vec<Gradient> {
    let whole = distances.iter().map(|(_, distance)| distance.reference.powi(2)).sum::<f64>().sqrt();
    let gradient = |(name, Distance { difference, reference })| {
        let vanishing = reference < VANISHING * whole;
        let error = relative(difference, if vanishing { whole } else { reference });
        Gradient { name, error, reference_norm: reference, vanishing }
    };
    distances.into_iter().map(gradient).collect()
}

#[derive(Serialize)]
pub struct Report {
    passed: bool,
    tolerance: f64,
    max_error: f64,
    tokens: u64,
    targets: u64,
    loss: f64,
    reference_loss: f64,
    grad_norm: f64,
    reference_grad_norm: f64,
    /// The share of the reference's choices of experts that the plan made otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    rerouted: Option<f64>,
    gradients: Vec<Gradient>,
}

impl Report {
    pub fn new(
        actual: &Step,
        expected: &Step,
        distances: Vec<(String, Distance)>,
        rerouted: Option<f64>,
        tolerance: f64,
    ) -> Self {
        let mut report = Self {
            passed: false,
            tolerance,
            max_error: f64::NAN,
            tokens: actual.pass.tokens,
            targets: actual.pass.targets,
            loss: actual.pass.loss,
            reference_loss: expected.pass.loss,
            grad_norm: actual.update.grad_norm,
            reference_grad_norm: expected.update.grad_norm,
            rerouted,
            gradients: gradients(distances),
        };
        report.max_error = report.worst().1;
        report.passed = report.max_error <= tolerance;
        report
    }

    fn errors(&self) -> impl Iterator<Item = (&str, f64)> {
        let scalars = [
            ("loss", relative(self.loss - self.reference_loss, self.reference_loss)),
            ("grad_norm", relative(self.grad_norm - self.reference_grad_norm, self.reference_grad_norm)),
        ];
        self.gradients
            .iter()
            .map(|gradient| (gradient.name.as_str(), gradient.error))
            .chain(scalars)
            .chain(self.rerouted.map(|share| ("the choice of experts", share)))
    }

    pub fn worst(&self) -> (&str, f64) {
        // Without its sign, NaN sorts above infinity.
        self.errors().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())).unwrap_or(("loss", f64::NAN))
    }

    pub fn verdict(&self) -> Result<()> {
        let ((name, error), tolerance) = (self.worst(), self.tolerance);
        ensure!(
            self.passed,
            "the plan does not match its reference: {name} has a relative error of {error:.2e}, \
             and the tolerance is {tolerance:e}"
        );
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.errors().map(|(name, _)| name.len()).max().unwrap_or(0);
        writeln!(f, "Relative L2 errors against the FP32 reference, over {} targets", self.targets)?;
        for (at, (name, error)) in self.errors().enumerate() {
            let vanishing = self.gradients.get(at).is_some_and(|gradient| gradient.vanishing);
            let note = if vanishing { "  (vanishes; relative to the whole gradient)" } else { "" };
            let mark = if error <= self.tolerance { "" } else { "  FAILED" };
            writeln!(f, "  {name:<width$}  {error:>8.2e}{note}{mark}")?;
        }
        writeln!(f, "The loss is {:.6}, and the reference's is {:.6}.", self.loss, self.reference_loss)?;
        let (outcome, (name, error)) = (if self.passed { "Passed" } else { "Failed" }, self.worst());
        write!(
            f,
            "{outcome}: the largest error is {error:.2e} ({name}); the tolerance is {:e}.",
            self.tolerance
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn errors(pairs: &[(&[f32], &[f32])]) -> Vec<f64> {
        let distances =
            pairs.iter().map(|(actual, expected)| (String::new(), Distance::between(actual, expected)));
        gradients(distances.collect()).iter().map(|gradient| gradient.error).collect()
    }

    #[test]
    fn an_error_is_relative_to_its_own_tensor_unless_that_vanishes() {
        assert_eq!(errors(&[(&[3.0, 5.0], &[3.0, 4.0]), (&[0.5], &[0.0])]), [0.2, 0.1]);
        assert_eq!(errors(&[(&[4.0], &[4.0]), (&[0.0], &[1e-4])]), [0.0, 1.0]);
        assert_eq!(errors(&[(&[0.0], &[0.0])]), [0.0]);
        assert!(errors(&[(&[f32::NAN], &[1.0])])[0].is_nan());
    }
}
