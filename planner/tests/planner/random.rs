//! Seeded random specs. Compiling checks each pass and verifies the plan; these tests add what must hold between plans.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use shardwright_plan::{Op, Opened, Plan, Precision, Program};
use shardwright_planner::{ComputeChoice, Overrides, compile_envelope};
use shardwright_spec::Recompute;

use crate::{parse, plan};

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Random(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.random_range(0..bound)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn flag(&mut self) -> bool {
        self.pick(&[false, true])
    }

    fn block(&mut self) -> String {
        let kv_heads = self.pick(&[1, 2]);
        format!(
            "attention = gqa(heads = {}, kv_heads = {kv_heads}, head_dim = {}, qk_norm = {}, qkv_bias = {}, \
             output_bias = {}, window = {}), mlp = {}({}, bias = {})",
            kv_heads * self.pick(&[1, 2, 3]),
            self.pick(&[8, 16]),
            self.flag(),
            self.flag(),
            self.flag(),
            self.pick(&["none", "3"]),
            self.pick(&["swiglu", "swiglu", "gelu"]),
            self.pick(&[8, 16, 40]),
            self.flag(),
        )
    }

    /// Sizes are often equal, so that a dimension mistaken for another of its size would not go unnoticed.
    fn spec(&mut self) -> String {
        let layers: Vec<_> = (0..=self.below(4)).map(|_| self.pick(&["a", "b"])).collect();
        let model = format!(
            "model random {{\n vocab = {}\n hidden = {}\n positions = {}\n norm = {}\n block a {{ {} }}\n \
             block b {{ {} }}\n layers = [{}]\n head lm {{ tied = {}, bias = {}, pad_multiple = {} }}\n}}\n",
            self.pick(&[16, 64, 101]),
            self.pick(&[8, 16, 24]),
            self.pick(&["rope", "rope(dims = 2)", "learned(16)", "none"]),
            self.pick(&["rms", "layer"]),
            self.block(),
            self.block(),
            layers.join(", "),
            self.flag(),
            self.flag(),
            self.pick(&[1, 48, 128]),
        );
        // Nothing frozen, a few parameters, all up to some point, or nearly all.
        let names: Vec<_> =
            parse(&model).model.parameters().into_iter().map(|parameter| parameter.name).collect();
        let (style, cut) = (self.below(5), self.below(names.len() + 1));
        let mut is_frozen = |index: usize| match style {
            0 | 1 => false,
            2 => self.below(6) == 0,
            3 => index < cut,
            _ => self.below(8) > 0,
        };
        let frozen: Vec<_> =
            (0..names.len()).filter(|&index| is_frozen(index)).map(|at| &*names[at]).collect();
        let (seq, micro_batch) = (self.pick(&[1, 8, 13, 16]), self.pick(&[1, 2, 3]));
        format!(
            "{model}train {{ seq = {seq}, micro_batch = {micro_batch}, freeze = [{}] }}",
            frozen.join(", ")
        )
    }

    fn overrides(&mut self) -> Overrides {
        let (precision, state) = self.pick(&[
            (ComputeChoice::Fp32, Precision::Fp32),
            (ComputeChoice::Bf16, Precision::Fp32),
            (ComputeChoice::Bf16, Precision::Bf16),
        ]);
        Overrides { precision: Some(precision), state: Some(state), ..Overrides::default() }
    }
}

/// Of the GEMMs that one micro-batch runs outside the head.
fn gemm_flops(plan: &Plan) -> f64 {
    let calls =
        [Program::Forward, Program::Backward].into_iter().flat_map(|p| plan.body.stages[0].calls(p, 0));
    let ops = calls.flat_map(|call| &plan.body.routines[call.routine.0 as usize].ops);
    let gemms =
        ops.filter(|op| matches!(op, Op::Matmul(_) | Op::GatedMatmul { .. } | Op::GatedMatmulGrad { .. }));
    gemms.map(|op| shardwright_planner::cost(op, &plan.body.batch).flops).sum()
}

#[test]
fn every_variant_verifies_and_only_full_recompute_adds_gemms() {
    for seed in 0..150 {
        let mut random = Random::new(seed);
        let (source, overrides) = (random.spec(), random.overrides());
        let mut flops = Vec::new();
        for recompute in [Recompute::None, Recompute::Selective, Recompute::Full] {
            for fusion in [false, true] {
                let overrides =
                    Overrides { recompute: Some(recompute), fusion: Some(fusion), ..overrides.clone() };
                flops.push(gemm_flops(&plan(&source, &overrides)));
            }
        }
        assert!(flops[..4].iter().all(|&count| count == flops[0]), "{flops:?}\n{source}");
        assert!(flops[4..].iter().all(|&count| count >= flops[0]), "{flops:?}\n{source}");
    }
}

#[test]
fn a_plan_survives_its_file_and_its_envelope_gives_it_again() {
    for seed in 1000..1030 {
        let mut random = Random::new(seed);
        let plan = plan(&random.spec(), &random.overrides());
        let bytes = plan.to_bytes().unwrap();
        let Opened::Current(read) = Plan::from_bytes(&bytes).unwrap() else { panic!("not current") };
        assert_eq!(*read, plan);
        assert!(compile_envelope(&read.envelope).unwrap().to_bytes().unwrap() == bytes, "seed {seed}");
    }
}
