"""Compiles a language model's training step into a static plan, and runs it."""

from ._head import FusedHead, HeadCalls
from ._jobs import export, train
from ._native import VERSION
from ._plan import Plan, compile
from ._records import Example
from ._samples import Sample, Token
from ._trainer import Evaluation, Job, Pass, Scores, Step, Trainer, Update
from .errors import BoundError, DeviceError, Error, FileError, InputError, JobError, Notice

__version__ = VERSION
__all__ = [
    "BoundError",
    "DeviceError",
    "Error",
    "Evaluation",
    "Example",
    "FileError",
    "FusedHead",
    "HeadCalls",
    "InputError",
    "Job",
    "JobError",
    "Notice",
    "Pass",
    "Plan",
    "Sample",
    "Scores",
    "Step",
    "Token",
    "Trainer",
    "Update",
    "compile",
    "export",
    "train",
]
