//! Notes which experts the routers choose, or gives them another plan's choices.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use shardwright_plan::op::Routing;
use shardwright_plan::{Column, DType, Op, Phase, Share};

use super::Site;
use crate::base::bytes::floats;
use crate::device::backend::{Backend, DeviceError, stage_of};
use crate::device::cpu::route_weights;

/// What one router chose in each of a rank's forward passes, in their order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Choices {
    /// The places that the rank routes.
    pub(crate) share: Share,
    /// Each as `Routing::Route` writes them.
    pub(crate) passes: VecDeque<Vec<f32>>,
}

#[derive(Debug, Default)]
pub struct RouterWatch {
    /// By the router's unit and label.
    pub(crate) choices: BTreeMap<String, Choices>,
    /// If the routers are to follow those: how many choices they were given, and how many they would not have made.
    pub(crate) followed: Option<[u64; 2]>,
}

impl RouterWatch {
    pub(super) fn after(&mut self, device: &mut impl Backend, site: Site) -> Result<(), DeviceError> {
        let routine = &site.body.routines[site.call.routine.0 as usize];
        let (Op::Routing(Routing::Route { rule, logits, live, choices, weights, .. }), Phase::Forward) =
            (&routine.ops[site.index], routine.phase)
        else {
            return Ok(());
        };
        let name = format!("{} ({})", site.call.unit, routine.labels[site.index]);
        let failed = |why: &str| DeviceError::Failed(format!("the router of {name} {why}"));
        let own = Vec::from_iter(floats(&site.read(device, choices)?));
        let Some([all, changed]) = &mut self.followed else {
            let mut places = stage_of(site.body, site.rank)?.columns.iter();
            let place = places
                .find(|at| at.column == Column::Live && at.at.at(site.slot, site.rank) == site.offset(live));
            let share = place.ok_or_else(|| failed("reads no column of the batch"))?.share;
            self.choices
                .entry(name)
                .or_insert(Choices { share, passes: VecDeque::new() })
                .passes
                .push_back(own);
            return Ok(());
        };

        let given = self.choices.get_mut(&name).and_then(|choices| choices.passes.pop_front());
        let given = given.filter(|given| given.len() == own.len() && logits.dtype == DType::F32);
        let given = given.ok_or_else(|| failed("has no choices that it can follow"))?;
        let (width, scores) = (choices.cols as usize, Vec::from_iter(floats(&site.read(device, logits)?)));
        let mut factors = vec![0.0; given.len()];
        let tokens = given.chunks(width).zip(own.chunks(width)).zip(scores.chunks(logits.stride as usize));
        for (((given, own), logits), factors) in tokens.zip(factors.chunks_mut(width)) {
            let experts = given.iter().filter(|&expert| (0.0..rule.experts as f32).contains(expert));
            let wanted = own.iter().filter(|&&expert| expert >= 0.0);
            *all += wanted.clone().count() as u64;
            *changed += wanted.filter(|expert| !given.contains(expert)).count() as u64;
            let found = route_weights(rule, logits, &Vec::from_iter(experts.map(|&expert| expert as usize)));
            factors[..found.len()].copy_from_slice(&found);
        }
        device.write(site.offset(choices), bytemuck::cast_slice(&given))?;
        device.write(site.offset(weights), bytemuck::cast_slice(&factors))
    }
}
