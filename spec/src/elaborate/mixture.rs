//! `mixture`: a router and its experts.

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Closure, Value};
use crate::model::layer::{DimId, Node, Split, path};
use crate::{Balance, BalanceOver, ExpertGroups, GroupScore, Mixture};

pub(super) const KEYS: &[&str] = &[
    "x",
    "experts",
    "top_k",
    "ffn",
    "activation",
    "bias",
    "router",
    "router_bias",
    "groups",
    "top_groups",
    "group_score",
    "normalize",
    "scale",
    "selection_bias",
    "balance",
    "z_loss",
    "capacity",
    "gated",
    "route_by",
    "expert_scales",
    "weighs_input",
];

impl<'a> Elaborator<'a> {
    pub(super) fn mixture(&mut self, call: Closure<'a>, x: Option<Tensor>) -> Option<Value<'a>> {
        let needed = [("experts", "64"), ("top_k", "8"), ("ffn", "1024"), ("activation", "silu_gate")];
        let [experts, top_k, ffn, activation] = needed.map(|(key, example)| self.need(&call, key, example));
        let (experts, ffn) = (self.size(&experts), self.size(&ffn));
        let top_k = experts.and_then(|experts| self.whole(&top_k, 1, experts));
        let sides = 1 + u32::from(self.switch(&call, "gated", true)?);
        let activation = self.function(&activation, sides).and_then(|function| {
            // Rows and columns of padding are zeros, and are computed like any other.
            let gradient = function.formula.gradient(&Vec::from_iter(0..sides as usize));
            let is_finite =
                gradient.evaluate(&vec![0.0; gradient.inputs]).iter().all(|value| value.is_finite());
            if is_finite {
                Some(function.formula)
            } else {
                self.must_be(&activation, "finite at 0, and so must its gradient")
            }
        });
        let scoring = call.get("router").filter(|router| router.word != Some("softmax"));
        let scores = scoring
            .map_or(Some(None), |scoring| self.function(&scoring, 1).map(|function| Some(function.formula)));
        let [bias, router_bias, normalize, expert_scales, weighs_input] =
            ["bias", "router_bias", "normalize", "expert_scales", "weighs_input"]
                .map(|key| self.switch(&call, key, false));
        let (groups, scale) =
            (self.groups(&call, experts, top_k), self.optional(&call, "scale", Self::positive));
        let balance =
            self.optional(&call, "balance", Self::balance).map(|balance| balance.unwrap_or(Balance::None));
        let by_bias = matches!(balance, Some(Balance::Bias { .. }));
        let selection_bias =
            self.optional(&call, "selection_bias", |this, value| match this.flag(value)? {
                false if by_bias => {
                    this.must_be(value, "true with `balance = bias`, which updates that bias")
                }
                written => Some(written),
            });
        let z_loss = self
            .optional(&call, "z_loss", |this, value| this.real(value, "0 or more", |weight| weight >= 0.0));
        let capacity = self
            .optional(&call, "capacity", |this, value| this.real(value, "1 or more", |times| times >= 1.0));
        let mixture = Mixture {
            router: path(self.frames.last().map_or("", |frame| &frame.prefix), "router"),
            experts: experts?,
            top_k: top_k?,
            ffn: ffn?,
            activation: activation?,
            bias: bias?,
            scores: scores?,
            router_bias: router_bias?,
            groups: groups?,
            normalize: normalize?,
            scale: scale?.unwrap_or(1.0),
            expert_scales: expert_scales?,
            weighs_input: weighs_input?,
            selection_bias: selection_bias?.unwrap_or(by_bias),
            balance: balance?,
            z_loss: z_loss?.unwrap_or(0.0),
            capacity: capacity?.unwrap_or(Mixture::DEFAULT_CAPACITY),
        };
        let (x, routed) = (x?, self.optional(&call, "route_by", |this, routed| this.per_token(routed))?);
        let is_whole =
            |one: &&Tensor| matches!(one.dims[..], [dim] if self.graph.dims[dim.0].split == Split::Whole);
        if let Some(odd) = [&x].into_iter().chain(&routed).find(|one| !is_whole(one)) {
            let shape = self.graph.describe(&odd.dims);
            let message = format!(
                "experts take one dimension that is not split, such as [hidden], and this is {shape}"
            );
            return self.refuse(&call.span, message, "");
        }
        [&x].into_iter()
            .chain(&routed)
            .filter(|one| one.dims != [DimId::HIDDEN])
            .for_each(|one| self.graph.dims[one.dims[0].0].in_vectors = true);
        if mixture.bias && !mixture.is_gated() {
            return self.refuse(&call.span, "experts without a gate cannot have biases", "");
        }
        if mixture.weighs_input && mixture.top_k > 1 {
            return self.refuse(
                &call.span,
                format!("`weighs_input` needs top_k = 1, not {}", mixture.top_k),
                "",
            );
        }
        if !self.graph.is_block
            || self.graph.values.iter().any(|value| matches!(value.node, Node::Mixture { .. }))
        {
            return self.refuse(
                &call.span,
                "a block can have one mixture of experts, and nothing else can",
                "",
            );
        }
        let [input, routed] = [&x, routed.as_ref().unwrap_or(&x)].map(|one| self.store(one, &call.span));
        let node = Node::Mixture { mixture: Box::new(mixture), x: input, routed };
        self.add_owner(x.dims, node, &call.span)
    }

    fn groups(
        &mut self,
        call: &Closure<'a>,
        experts: Option<u64>,
        top_k: Option<u64>,
    ) -> Option<Option<ExpertGroups>> {
        let Some(groups) = call.get("groups") else {
            let Some(stray) = call.get("top_groups").or(call.get("group_score")) else { return Some(None) };
            return self.refuse(&stray.span, format!("`{}` has no effect without `groups`", stray.key()), "");
        };
        let (count, choices) =
            (self.size(&groups), [("max", GroupScore::Max), ("top_two", GroupScore::TopTwo)]);
        let score = self.optional(call, "group_score", |this, score| this.choice(score, &choices));
        let help = "add it, as in `top_groups = 4`";
        let top =
            call.get("top_groups").or_else(|| self.absent(&groups.span, "`groups` needs `top_groups`", help));
        let (count, score, top_value, experts, top_k) =
            (count?, score?.unwrap_or(GroupScore::Max), top?, experts?, top_k?);
        if !experts.is_multiple_of(count) {
            return self.must_be(&groups, &format!("a divisor of experts = {experts}, not {count}"));
        }
        let (size, top) = (experts / count, self.whole(&top_value, 1, count)?);
        if score == GroupScore::TopTwo && size < 2 {
            return self.must_be(
                &groups,
                &format!("at most {}, since `top_two` needs two experts in a group", experts / 2),
            );
        }
        if top * size < top_k {
            let least = top_k.div_ceil(size);
            return self.must_be(
                &top_value,
                &format!("at least {least}, for groups of {size} to hold top_k = {top_k} experts"),
            );
        }
        Some(Some(ExpertGroups { count, top, score }))
    }

    fn balance(&mut self, value: &Value<'a>) -> Option<Balance> {
        let call = self.option(value, &[("none", &[]), ("aux", &["weight", "per"]), ("bias", &["rate"])])?;
        let number = self.need(&call, if value.callee()?.name == "aux" { "weight" } else { "rate" }, "0.001");
        let number = self.positive(&number);
        if call.name != "aux" {
            return Some(Balance::Bias { rate: number? });
        }
        let sets = [("sequence", BalanceOver::Sequence), ("batch", BalanceOver::Batch)];
        let per = self.optional(&call, "per", |this, per| this.choice(per, &sets))?;
        Some(Balance::Aux { weight: number?, per: per.unwrap_or(BalanceOver::Sequence) })
    }
}
