"""What a job writes to stdout and stderr."""

import logging
import re

import pytest

import sotlab
from sotlab.utils.diagnostics import Diagnostic, DiagnosticLog, log_to_stderr
from tests.support import FAST_OVERRIDES


@pytest.mark.parametrize("verbose", [False, True])
def test_info_is_shown_only_if_verbose(workspace, verbose):
    result = workspace.run("dataset=vot", "holdout_seed=1", f"verbose={verbose}", *FAST_OVERRIDES)
    assert {diagnostic.severity for diagnostic in result.diagnostics} == {logging.INFO, logging.WARNING}
    for diagnostic in result.diagnostics:
        is_shown = verbose or diagnostic.severity == logging.WARNING
        assert result.stderr.count(diagnostic.message) == is_shown
        assert diagnostic.message not in result.stdout


def test_at_most_three_lines_follow_table(workspace):
    overrides = ("tracker=[mosse,kcf]", "baseline=kcf", "paper=true", "export=got10k", "report=false")
    result = workspace.run(*workspace.write_videos(3), *overrides)
    lines = result.stdout.splitlines()
    last_row = max(index for index, line in enumerate(lines) if re.match(r"(kcf|mosse) +\d", line))
    assert len(lines[last_row + 1 :]) <= 3
    assert lines[-1] == "Files: out1, with export/, paper/"


@pytest.mark.parametrize("overrides", [["dataset=otb"], ["dataset.length=4"]])
def test_default_job_has_no_warning(workspace, overrides):
    result = workspace.run(*overrides, "report=false")
    assert result.warnings == []
    assert max(map(len, result.stdout.splitlines()[1:])) <= 100


def test_errors_repeat_for_each_job_and_warnings_do_not(caplog):
    log, error, warning = DiagnosticLog(), Diagnostic.error("e", "failed"), Diagnostic.warning("w", "skipped")
    for job_number in (0, 1, 1):
        log.write([error, warning], job_number)
    assert [vars(record)["diagnostic"] for record in caplog.records] == [warning, error, error]
    assert caplog.messages == ["job 0: skipped", "job 0: failed", "job 1: failed"]


def test_secrets_are_redacted_in_records_and_on_stderr(caplog, capsys):
    with log_to_stderr():
        DiagnosticLog().write([Diagnostic.error("e", "api_key=first-value")])
        logging.getLogger("sotlab.other").warning("password=%s \x1b[2J", "second-value")
    assert vars(caplog.records[0])["diagnostic"].message == caplog.messages[0] == "api_key=***"
    assert capsys.readouterr().err.splitlines() == ["Error: api_key=***", "Warning: password=***  [2J"]


def test_evaluate_uses_script_handlers_and_restores_logger(caplog, capsys):
    package_logger = logging.getLogger("sotlab")
    expected = (list(package_logger.handlers), package_logger.level)
    scores = sotlab.evaluate("vot", verbose=True)
    assert [vars(record)["diagnostic"] for record in caplog.records] == scores.diagnostics != []
    assert capsys.readouterr() == ("", "")
    assert (package_logger.handlers, package_logger.level) == expected
