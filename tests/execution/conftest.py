import pytest
import torch

import streamconv
from tests.models import tiny

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def save(tmp_path):
    """Plays the trainer. Each iteration's final norm holds its number."""
    streamconv.convert(tiny("llama").path, run := tmp_path / "run", to="megatron")

    def save(iteration, value=None):
        state = torch.load(run / "release/mp_rank_00/model_optim_rng.pt", weights_only=False) | {"iteration": iteration}
        state["model"]["decoder.final_layernorm.weight"].fill_(iteration if value is None else value)
        (folder := run / f"iter_{iteration:07d}/mp_rank_00").mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / "model_optim_rng.pt")
        (run / TRACKER).write_text(str(iteration))
        return run

    return save
