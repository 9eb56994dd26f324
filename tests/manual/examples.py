"""Extracting the examples of a manual page, and running them in this process."""

import re
import runpy
import subprocess
from dataclasses import dataclass

from tests.support import call_script, write_lines

BLOCK = re.compile(r"(?:<!-- test: (.*?) -->\n)?```(sh|python)\n((?s:.*?))```")


@dataclass
class ScriptResult:
    """The global variables and the output of a Python example or a benchmark."""

    variables: dict
    stdout: str

    def __getitem__(self, name):
        return self.variables[name]


def list_blocks(page):
    """Return the extra arguments, the language and the code of each block that is not skipped."""
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (note.split(), language, code) for note, language, code in blocks if not note.startswith("skip, ")
    ]


def run_examples(page, workspace):
    """Return a result for each command and script of `page`. A block that defines a plugin is saved."""
    results = []
    for extra_arguments, language, code in list_blocks(page):
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                results += _run_line(line, extra_arguments, workspace)
        elif plugin_path := re.match(r"# (plugins/\w+\.py)\n", code):
            write_lines(workspace.path / plugin_path[1], code)
        else:
            script = write_lines(workspace.path / "example.py", code)
            results.append(ScriptResult(*call_script(runpy.run_path, str(script), [], workspace.path)))
    return results


def _run_line(line, extra_arguments, workspace):
    if not line.startswith("python "):
        subprocess.run(["bash", "-ec", line], cwd=workspace.path, check=True)
        return []
    # The shell splits the line, so that a missing quote shows.
    words = subprocess.check_output(["bash", "-ec", f"printf '%s\\n' {line}"], cwd=workspace.path, text=True)
    match words.splitlines() + extra_arguments:
        case ["python", "run.py", *arguments]:
            return [workspace.run(*arguments)]
        case ["python", "-m", module, *arguments]:
            return [ScriptResult(*call_script(runpy.run_module, module, arguments, workspace.path))]
    raise AssertionError(f"unknown command {line!r}")
