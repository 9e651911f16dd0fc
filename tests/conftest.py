import inspect
import json
import os
from dataclasses import dataclass

import pytest

from streamconv.cli.commands import execute
from tests.consumers import environments

CONSUMERS = {"megatron_core", "megatron_trainer", "megatron_te_trainer", "megatron_bridge", "cerebras", "flash_attn"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need no consumer and are not slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --quick")
    environments.is_quick = config.option.quick
    if config.option.quick:
        config.option.markexpr = "not slow"


def pytest_collection_modifyitems(config, items):
    """--quick would skip a test once it asks for a consumer. One that names it need not prepare for that."""
    if config.option.quick:
        for item in items:
            if names_a_consumer(item.function):
                item.add_marker(pytest.mark.skip("--quick leaves out real consumers."))


def names_a_consumer(test):
    """Itself, or in a helper that it calls."""
    helpers = [test.__globals__.get(name) for name in test.__code__.co_names]
    functions = [test, *filter(inspect.isfunction, helpers)]
    return any(not CONSUMERS.isdisjoint(function.__code__.co_names) for function in functions)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI everything is installed, and a skip would hide that something is not."""
    report = yield
    if report.skipped and os.environ.get("STREAMCONV_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """The command line, in this process. Anything that would reach a user as a traceback fails the test."""

    def run(*argv):
        capsys.readouterr()
        status = execute([str(word) for word in argv])
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def out(tmp_path):
    """A DST, alone in its parent."""
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs/out"


@pytest.fixture
def refused(cli, out):
    """Runs a conversion that must be refused with nothing left behind, and gives the message."""

    def run(source, *options, status=2):
        ran = cli("convert", source, out, *options)
        assert (ran.status, list(out.parent.iterdir())) == (status, []), ran
        return ran.err

    return run
