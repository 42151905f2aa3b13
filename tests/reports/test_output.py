"""Report path validation and file output."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_audit.errors import UserError
from mcp_audit.reports.model import Report
from mcp_audit.reports.output import get_report_format, write_reports
from mcp_audit.reports.output_paths import check_paths


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("report.json", "json"),
        ("REPORT.HTML", "html"),
        ("checks.json", "checks"),
        ("ci.checks.json", "checks"),
        ("healthchecks.json", "json"),
        ("a.sarif.json", "sarif"),
        ("a.b.xml", "junit"),
        ("/dev/stdout", "json"),
    ],
)
def test_file_suffix_selects_format(name, format):
    assert get_report_format(Path(name)) == format


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("report.pdf", "end its name in one of .*html"),
        ("json", "cannot tell the format"),
        ("missing/report.json", "there is no directory"),
        ("directory.json", "it is a directory"),
        ("x" * 300 + ".json", "too long"),
    ],
)
def test_invalid_path_is_rejected_with_cause(tmp_path, name, cause):
    (tmp_path / "directory.json").mkdir()
    with pytest.raises(UserError, match=cause):
        check_paths([tmp_path / name])


def test_file_is_replaced_atomically_preserving_symlink_and_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.json"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    with target.open() as reader:
        write_reports(Report(), [link])
        assert reader.read() == "old"
    assert json.loads(target.read_text())["format_version"] == 1
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_failed_write_preserves_old_report_and_writes_other_formats(tmp_path):
    large_path, small_path = tmp_path / "report.html", tmp_path / "report.json"
    large_path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=r"^cannot write \S+report.html: File too large$"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
            write_reports(Report(), [large_path, small_path])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert large_path.read_text() == "old" and json.loads(small_path.read_text())
    assert sorted(tmp_path.iterdir()) == [large_path, small_path]


def run_python(code, **options):
    imports = "from pathlib import Path; from mcp_audit.reports.output import *; "
    return subprocess.run([sys.executable, "-c", imports + code], stderr=subprocess.PIPE, text=True, **options)


def test_redirected_stdout_is_appended_to(tmp_path):
    with (tmp_path / "log").open("w") as log:
        code = "print_report(Report(notes=['é']), 'text'); write_reports(Report(), [Path('/dev/stdout')])"
        run_python(code, stdout=log, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    text, _, rest = (tmp_path / "log").read_text().partition("{")
    assert "\\xe9" in text and json.loads("{" + rest)["format_version"] == 1


def test_broken_stdout_pipe_is_not_error():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = run_python("print_report(Report(), 'json')", stdout=write_fd)
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (0, "")
