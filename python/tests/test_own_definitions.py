"""A loss with its own columns, and a family from a user's file."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from support import MODEL, command, read_lines

LOSS = """
loss scaled() {
  input gain = per_token
  metric mean_gain = gain
  out = -gain * logprob
}
role actor { loss = scaled() }
"""
IDS, GAIN = [1, 2, 3, 4], [0.0, 2.0, 7.0]


class Tensor:
    """Offers nothing but DLPack."""

    def __init__(self, values):
        array = np.array(values)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def trainer(**flags):
    Path("own.sw").write_text(MODEL + LOSS)
    return sw.Trainer("own.sw", precision="fp32", seq=16, random_weights=True, **flags)


@pytest.mark.parametrize("kind", [list, np.array, Tensor])
@pytest.mark.parametrize("theirs", ["gain", "reward"])
def test_a_column_is_a_list_an_array_or_a_tensor(kind, theirs):
    own = trainer(columns=None if theirs == "gain" else {"gain": theirs})
    records = [{"input_ids": IDS, theirs: kind(GAIN)}]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = -(own.score(records)[0].scores * GAIN).mean()
        assert own.encode(records)[0]["labels"].tolist() == [-100, 2, 3, 4]
        reports = own.evaluate(records), own.step(records)
    for report in reports:
        assert report.loss == pytest.approx(expected, rel=1e-5)
        assert report.metrics["mean_gain"] == 3


def test_arrays_are_taken_as_they_stand():
    # As a record, this would be split into rows.
    with pytest.raises(sw.InputError, match="example 0"):
        trainer().step([{"input_ids": np.arange(40), "gain": np.ones(39)}])


def test_a_misspelt_column_is_refused_or_noticed():
    own = trainer()
    with pytest.raises(sw.InputError, match=r"needs the column `gain`.*nothing reads `gian`"):
        own.step([{"input_ids": IDS, "gian": np.array(GAIN)}])
    with pytest.warns(sw.Notice, match="`gains`"):
        own.step([{"input_ids": IDS, "gain": GAIN, "gains": GAIN}])
    with pytest.raises(sw.InputError, match="`gain`: a set is neither"):
        own.step([{"input_ids": IDS, "gain": set(GAIN), "note": "a record"}])
    with pytest.raises(sw.InputError, match="the loss reads `gain`"):
        trainer(columns={"gaim": "reward"})


def test_train_logs_the_metric():
    Path("own.sw").write_text(MODEL + LOSS)
    records = [{"input_ids": IDS, "reward": Tensor(GAIN)}]
    sw.train("own.sw", records, columns={"gain": "reward"}, seq=16, steps=1, log="log")
    assert read_lines("log")[0]["mean_gain"] == 3


def test_family_is_a_keyword(base):
    records = [{"input_ids": IDS}]
    expected = sw.Trainer("base", seq=16).score(records)[0].scores
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    Path("mine.sw").write_text(
        command(f"library {config['model_type']}").replace(config["model_type"], "mine")
    )
    with pytest.raises(sw.InputError, match="mine"):
        sw.Trainer("base", seq=16)

    flags = {"family": Path("mine.sw"), "seq": 16}
    for own in sw.Trainer("base", **flags), sw.Trainer(sw.compile("base", **flags)):
        assert own.score(records)[0].scores.tolist() == expected.tolist()
    tuned = sw.export(sw.train("base", records, steps=1, **flags), "tuned")
    assert json.loads((tuned / "config.json").read_text())["model_type"] == "mine"
