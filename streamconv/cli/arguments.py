"""The parser. The options of a job come from its definition."""

import argparse
from collections.abc import Iterable, Sequence

from streamconv.job import CONTENT, LAYOUT, OPTIONS, OUTPUT, RUNNING, flag
from streamconv.version import __version__

DESCRIPTION = "Convert and reshard huge model checkpoints at the speed of a file copy, in constant memory."
EPILOG = "Exit status: 0 done; 1 failed while running, or found a difference; 2 refused before any writing."
READING = ("iteration", "family", "hf_config", "source_config", "set", "ignore_setting")
REPEATED = ("GLOB", "KEY=VALUE")
ENGINE = ("workers", "memory", "device", "ray", "ray_resources", "task_timeout")


def parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """The parser for this command line. A verb that it does not name is only listed, which saves start-up time."""
    root = argparse.ArgumentParser("streamconv", description=DESCRIPTION, epilog=EPILOG)
    root.add_argument("--version", action="version", version=f"streamconv {__version__}")
    verbs = root.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(name: str, usage: str, text: str, options: Iterable[str] = ()) -> argparse.ArgumentParser:
        command = verbs.add_parser(
            name,
            usage=f"streamconv {name} {usage}",
            help=text,
            description=text,
            allow_abbrev=False,
            add_help=name in argv,
            argument_default=argparse.SUPPRESS,
        )
        _add_options(command, options if name in argv else ())
        command.add_argument("--json", action="store_true", help="print one JSON object on stdout")
        return command

    def place(command: argparse.ArgumentParser, *names: str) -> None:
        for name in names:
            command.add_argument(name, metavar=OPTIONS[name].value, help=OPTIONS[name].text)

    every = _in(CONTENT, LAYOUT, RUNNING, OUTPUT)
    place(
        verb("convert", "SRC DST --to FORMAT [options]", "convert or reshard a checkpoint", every),
        "source",
        "destination",
    )

    plan = verb(
        "plan",
        "SRC --to FORMAT [options]",
        "show what a job would write, from headers alone",
        (*_in(CONTENT, LAYOUT), "workers", "memory"),
    )
    place(plan, "source")
    plan.add_argument("--tensors", action="store_true", help="list each output tensor and its source")

    run = verb("run", "JOB.yaml [options]", "run a job file; flags override it", ("source", "destination", *every))
    run.add_argument("job_file", metavar="JOB.yaml")

    inspect = verb("inspect", "SRC [options]", "show a checkpoint's format, architecture and layout", READING)
    place(inspect, "source")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")

    verify = verb(
        "verify",
        "DST [--source SRC] [--logits REF]",
        "check an output against its manifest",
        (*ENGINE, *READING[1:4], "tokenizer"),
    )
    place(verify, "destination")
    verify.add_argument("--source", metavar="SRC", help="also derive every byte again from this source")
    verify.add_argument("--logits", metavar="REF", help="also compare logits with an hf checkpoint, or a file of them")
    verify.add_argument("--atol", type=float, metavar="X", help="how far logits may differ (0.001)")

    diff = verb(
        "diff",
        "A B [--atol X]",
        "compare any two checkpoints",
        (*ENGINE, "family", "hf_config", *READING[4:], "weights_only"),
    )
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    diff.add_argument("--atol", type=float, metavar="X", help="values may differ by this much, and dtypes too")

    verb("formats", "", "list what converts to what, and how each is proved")
    return root


def _in(*groups: str) -> list[str]:
    return [name for group in groups for name, option in OPTIONS.items() if option.group == group]


def _add_options(command: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Adds job options to a command. Values stay text here: the job parses them, as it does those of a job file."""
    groups = {}
    for name in names:
        title, value, text = OPTIONS[name]
        if title not in groups:
            groups[title] = command.add_argument_group(title or "source and destination")
        if value:
            groups[title].add_argument(
                flag(name), metavar=value, help=text, action="append" if value in REPEATED else "store"
            )
        else:
            groups[title].add_argument(flag(name), action="store_true", help=text)
