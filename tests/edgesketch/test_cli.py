import os
import subprocess
import sys

import pytest

from tests.support.processes import run_edgesketch


def run_without_modules(modules, *arguments, **environment):
    """Run the command line with `arguments`, making the import of each of `modules` fail."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r})); from edgesketch.cli import main; main()"
    )
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("arguments", "missing_module", "extra"),
    [
        (["fleet", "--store", "sqlite:///none.db"], "sqlalchemy", "collector"),
        (["demo"], "uvicorn", "demo"),
        (["fleet", "--store", "postgresql://127.0.0.1/fleet"], "psycopg", "postgresql"),
    ],
)
def test_missing_module_error_names_extra_to_install(arguments, missing_module, extra):
    result = run_without_modules([missing_module], *arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"pip install '.[{extra}]'" in line


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("c", ["check", "collector", "configure", "copy-store"]),
        ("agent --sta", ["--state-dir"]),
        ("collector --l", []),
    ],
)
def test_shell_completion_works_without_extras(words, expected):
    environment = {"COMP_WORDS": f"edgesketch {words}", "COMP_CWORD": str(len(words.split()))}
    result = run_without_modules(["sqlalchemy"], _EDGESKETCH_COMPLETE="bash_complete", **environment)
    assert (result.stdout.split(), result.stderr) == ([f"plain,{word}" for word in expected], "")


@pytest.mark.parametrize("arguments", [["demo", "--duration", "soon"], ["agent", "--sorce", "x"], ["replya"]])
def test_usage_error_prints_one_line(arguments):
    result = run_edgesketch(*arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_user_module_named_agent_does_not_shadow_python_api(tmp_path):
    for name in ("agent", "collector", "firmware_sim"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    program = (
        "import edgesketch as e; e.Sketch(['a']).update([1]); e.parse('1,2'); e.decode_report; e.Denclue"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_tables_print_on_non_utf8_terminal(tmp_path):
    (tmp_path / "log.csv").write_text("Kühlraum,rh\n4.5,80\n4.7,82\n")
    result = run_edgesketch("replay", tmp_path / "log.csv", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr, "K?hlraum" in result.stdout) == (0, "", True)


def test_usage_error_redacts_password_in_url():
    result = run_edgesketch("agent", "mqtt://pi:hunter2@hub")
    assert "(mqtt://pi:***@hub)" in result.stderr
