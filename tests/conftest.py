import os

import pytest
from hypothesis import settings

from rnnstream.cli.main import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.register_profile("long", max_examples=3000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return fail_skips_in_ci((yield))


def fail_skips_in_ci(report):
    if report.skipped and os.environ.get("CI") and "needs a GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"No test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, request):
    """Runs a command in a folder with its module's MODEL as m. Returns its output or, if it must fail, its error."""
    monkeypatch.chdir(tmp_path)
    request.module.MODEL.with_metadata({"sample_rate": 8000}).save("m")

    def run(*arguments, fails=False):
        status, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        assert status == fails, err
        assert err.count("\n") == fails
        return err if fails else out

    return run
