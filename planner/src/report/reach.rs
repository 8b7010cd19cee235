//! What each loss trains.

use std::fmt;

use serde::Serialize;
use shardwright_plan::Body;
use shardwright_plan::task::Reach;

#[derive(Clone, Debug, Serialize)]
pub struct LossReach {
    pub loss: String,
    /// Where they lie, such as `layers[2..9]` or `norm`.
    pub places: Vec<String>,
    pub parameters: Vec<String>,
}

pub fn losses(body: &Body) -> Vec<LossReach> {
    let one = |Reach { loss, parameters }: &Reach| {
        let reached = parameters.iter().filter_map(|run| body.state.parameters.get(run.clone())).flatten();
        let names: Vec<_> = reached.map(|parameter| parameter.name.clone()).collect();
        let runs = names.chunk_by(|a, b| match (layer(a), layer(b)) {
            (Some(a), Some(b)) => b <= a + 1,
            _ => top(a) == top(b),
        });
        let places = runs.map(|run| match (layer(&run[0]), layer(&run[run.len() - 1])) {
            (Some(first), Some(last)) => format!("layers[{first}..{}]", last + 1),
            _ => top(&run[0]).into(),
        });
        LossReach { loss: loss.clone(), places: places.collect(), parameters: names }
    };
    body.task.reach.iter().map(one).collect()
}

fn top(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

fn layer(name: &str) -> Option<u64> {
    top(name.strip_prefix("layers.")?).parse::<u32>().ok().map(u64::from)
}

impl fmt::Display for LossReach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parameters.len() {
            0 => write!(f, "  {:<9}nothing", self.loss),
            count => write!(f, "  {:<9}{count} of the tensors in {}", self.loss, self.places.join(", ")),
        }
    }
}
