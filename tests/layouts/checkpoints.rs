//! A checkpoint moves between two random layouts of one model, and every tensor keeps its bits, as it does through
//! the host's memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use libtest_mimic::Failed;
use safetensors::SafeTensors;
use shardwright::runtime::{Checkpoint, Device, Trainer};
use shardwright_planner::Overrides;

use crate::generate::{Case, Random};
use crate::{take_step, trainer};

/// The layouts of other cases are tried until one suits this model.
fn another(case: &Case, seed: u64) -> Option<Trainer> {
    (1..200).find_map(|attempt| {
        let layout = Random::new(seed + 1000 * attempt).case().parallel;
        let layout = Overrides { seq: case.parallel.seq, stage_layers: None, ..layout };
        trainer(&case.source, &layout, 0, Device::Cpu).ok().filter(|_| layout != case.parallel)
    })
}

/// The bytes that all of a checkpoint's files hold of each tensor.
fn tensors(checkpoint: &Path) -> Result<BTreeMap<String, Vec<u8>>, Failed> {
    let mut tensors = BTreeMap::<_, Vec<u8>>::new();
    for entry in checkpoint.read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            for (name, tensor) in SafeTensors::deserialize(&std::fs::read(path)?)?.tensors() {
                tensors.entry(name).or_default().extend(tensor.data());
            }
        }
    }
    Ok(tensors)
}

pub fn moves(seed: u64) -> Result<(), Failed> {
    let (case, folder) = (Random::new(seed).case(), tempfile::tempdir()?);
    let case = if seed % 4 == 3 { crate::muon::chosen_in(case)? } else { case };
    let save = |trainer: &mut Trainer, name: &str| -> Result<PathBuf, Failed> {
        trainer.save(folder.path().join(name), None)?;
        Ok(Checkpoint::open(folder.path().join(name))?.path().to_owned())
    };
    let pass_on = |from: &Path, mut trainer: Trainer, name: &str| -> Result<_, Failed> {
        trainer.resume(&Checkpoint::open(from)?)?;
        Ok((save(&mut trainer, name)?, trainer))
    };
    let fresh = |layout| trainer(&case.source, layout, seed + 1, Device::Cpu);

    let mut first = trainer(&case.source, &case.parallel, seed, Device::Cpu)?;
    let trains = !case.source.contains("loss = none");
    trains.then(|| take_step(&mut first, &case.steps[1], seed, false)).transpose()?;
    let saved = save(&mut first, "first")?;
    let (moved, mut second) =
        pass_on(&saved, another(&case, seed).ok_or("no other layout suits the model")?, "second")?;
    for parameter in first.plan().clone().parameters() {
        assert!(
            first.parameter(&parameter.name)? == second.parameter(&parameter.name)?,
            "{}",
            parameter.name
        );
    }

    // One rank writes each tensor whole, so equal sizes show that several wrote each element once.
    let whole = tensors(&pass_on(&saved, fresh(&case.single)?, "whole")?.0)?;
    assert!(whole == tensors(&pass_on(&moved, fresh(&case.single)?, "whole again")?.0)?);
    let sizes = |tensors: &BTreeMap<_, Vec<u8>>| tensors.values().map(Vec::len).collect::<Vec<_>>();
    assert_eq!([sizes(&tensors(&saved)?), sizes(&tensors(&moved)?)], [sizes(&whole), sizes(&whole)]);

    let (_, mut resumed) = pass_on(&moved, fresh(&case.parallel)?, "back")?;
    for examples in [&case.steps[2], &case.steps[0]].into_iter().filter(|_| trains) {
        resumed.offload().and_then(|()| resumed.reload())?;
        assert_eq!(
            take_step(&mut resumed, examples, seed, false)?,
            take_step(&mut first, examples, seed, false)?
        );
    }
    Ok(())
}
