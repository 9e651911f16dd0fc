"""From a Model to `model.mdl` and `params.yaml`."""

from typing import Any

import yaml

from streamconv.checkpoints import companions
from streamconv.checkpoints.cerebras.mapping import (
    CARRIED,
    CEREBRAS,
    FIRST_RELEASE,
    PARAMS,
    SECTION,
    STATED,
    WEIGHTS,
    implied,
    stored_tensors,
)
from streamconv.checkpoints.cerebras.reading import Params
from streamconv.checkpoints.format import Written
from streamconv.errors import some
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.rules import state_dict
from streamconv.model.ways_on import require_expressible
from streamconv.plans import OutputFile
from streamconv.transforms.vocabulary import with_vocab_rows


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    require_expressible(model.arch, model.dialect, CEREBRAS, "Cerebras")
    model = with_vocab_rows(model, model.arch.vocab, ledger)
    if isinstance(model.native, Params):
        document = _for_release(model.native.document, job.to, ledger)
    else:
        carried = {key: value for key, value in (model.config or {}).items() if key in CARRIED}
        params = CEREBRAS.write(model.arch) | STATED | carried | {"mixed_precision": True}
        document = _for_release({SECTION: params}, job.to, ledger)
    files = [OutputFile.of(PARAMS, yaml.safe_dump(document, encoding="utf-8"))]
    if job.config_only:
        return Written(files, PARAMS, {})
    from streamconv.containers import hdf5

    tensors = state_dict(stored_tensors(model.arch, job.to), model.tensors)
    tensors |= {name: tensor for name, (tensor, _) in implied(model.arch, model.tensors, job.to).items()}
    files += [OutputFile(WEIGHTS, hdf5.lay_out(SECTION, tensors)), *companions.output_files(model, model.config)]
    advice = (
        ""
        if document.keys() - {SECTION}
        else f"To train, add train_input, optimizer and runconfig to {{DST}}/{PARAMS}."
    )
    return Written(files, WEIGHTS, {}, advice)


def _for_release(document: dict[str, Any], release: str, ledger: Ledger) -> dict[str, Any]:
    """The YAML as that release spells it. 2.1 renamed the choice of a 16-bit type, and moved the precision level."""
    params, run = dict(document[SECTION]), dict(document.get("runconfig") or {})
    if release == FIRST_RELEASE:
        params["use_position_embedding"] = True
        if "fp16_type" in params:
            params["use_bfloat16"] = params.pop("fp16_type") == "bfloat16"
    else:
        if "use_bfloat16" in params:
            params["fp16_type"] = "bfloat16" if params.pop("use_bfloat16") else "float16"
        if "precision_opt_level" in params:
            run["precision_opt_level"] = params.pop("precision_opt_level")
    if others := [str(key) for key in document if key != SECTION]:
        ledger.notes.append(f"The sections {some(others)} are copied. Check them against the notes of {release}.")
    return document | {SECTION: params} | ({"runconfig": run} if run else {})
