"""Megatron-LM's trainer as the trainers of reward models and critics change it: a plain linear is the output layer."""

import torch

from tests.consumers.megatron_cpu import trainer
from tests.consumers.megatron_cpu.trainer import arguments, global_vars, logits, save_random, tensor_parallel, train

__all__ = ["logits", "save_random", "train"]


class Scores(torch.nn.Linear):
    """It is whole on each rank, and is called as Megatron calls its output layer."""

    gather_output = True

    def forward(self, hidden, weight=None, **_):
        assert weight is None, "Megatron ties the scores to the embedding"
        if global_vars.get_args().sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return super().forward(hidden).float(), None


def _add_flags(parser, add_megatrons=arguments.add_megatron_arguments):
    parser.add_argument("--task-type", choices=["seq_cls", "token_cls"])
    parser.add_argument("--num-labels", type=int)
    parser.add_argument("--score-bias", action="store_true")
    parser.add_argument("--as-critic", action="store_true", help="as in slime, whose args do not tell of the scores")
    return add_megatrons(parser)


def _build(build_megatrons=trainer._build, **where):
    model, args = build_megatrons(**where), global_vars.get_args()
    if model.post_process:
        labels, bias = (1, True) if args.as_critic else (args.num_labels, args.score_bias)
        model.output_layer = Scores(args.hidden_size, labels, bias, dtype=args.params_dtype)
    return model


def _forward_step(samples, model):
    ids = next(samples)[:, :-1]
    length = ids.shape[1]

    def reduce(scores):
        total, count = (scores - 1).square().sum(), torch.tensor(length, dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach().clone(), count])}

    return model(ids, torch.arange(length)[None], torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)), reduce


def _save(*given, save_megatrons=trainer.checkpointing.save_checkpoint):
    args = global_vars.get_args()
    if vars(args).pop("as_critic"):
        del args.task_type, args.num_labels, args.score_bias
    save_megatrons(*given)


arguments.add_megatron_arguments = _add_flags
trainer._build, trainer._forward_step, trainer.checkpointing.save_checkpoint = _build, _forward_step, _save
