"""The keys under which checkpoints and archives store the results of jobs.

A key is a digest of JSON, so it depends on serialised names alone. Archives store these keys: a change to what is
hashed needs a new `KEY_FORMAT` and a migration, as `legacy_job_keys` is for format 1.
"""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from edge_runtime.core.strict_model import StrictModel
from trainer.study.options import StudyDesign
from trainer.study.runner import Job

KEY_FORMAT: Final = 2
_KEY_LENGTH = 32  # hexadecimal digits


def make_key_function(design: StudyDesign, version: str) -> Callable[[Job], str]:
    """Return the function that gives the key of each job of the study `design`, as run by the release `version`."""
    fingerprint = compute_fingerprint(encode_json(collect_settings(design, version)), design)
    return partial(compute_job_key, fingerprint)


def compute_job_key(fingerprint: str, job: Job) -> str:
    """Return the key of `job` within the study that has `fingerprint`."""
    return hash_key_text(encode_json([fingerprint, job.run_index, job.name.value, job.arguments]))


def collect_settings(design: StudyDesign, version: str) -> dict[str, Any]:
    """Return all that the results of jobs depend on, apart from the arrays of the dataset."""
    return {
        "version": version,
        "recipe": design.recipe,
        "options": design.options,
        "bands": design.dataset.measurements.bands,
        "texture": design.dataset.texture,
    }


def compute_fingerprint(settings_text: str, design: StudyDesign) -> str:
    """Hash `settings_text` and the study's arrays, so that one study never uses the results of another."""
    dataset = design.dataset
    arrays = (
        dataset.measurements.reflectance,
        *dataset.measurements.textures.values(),
        dataset.target,
        dataset.groups,
        np.array([] if design.stage_labels is None else design.stage_labels),
        design.splits.final[0],
    )
    digest = hashlib.sha256(settings_text.encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def hash_key_text(text: str) -> str:
    """Return the truncated SHA-256 digest of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]


def encode_json(value: object) -> str:
    """Return `value` as JSON, with each record as it is stored."""
    return json.dumps(value, default=_dump_record)


def _dump_record(record: StrictModel) -> Any:
    # Unlike `model_dump`, this writes an integer in a float field as it is read back from an archive.
    return json.loads(record.model_dump_json(by_alias=True))
