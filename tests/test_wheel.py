"""What a wheel holds. tools/check_install.py goes on to install one and run it."""

import ast
import email
import re
import sys
import tomllib
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

import ggrt

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_source_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = build_wheel(str(tmp_path))
    assert name == f"ggrt-{ggrt.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}

    about = f"ggrt-{ggrt.__version__}.dist-info/"
    sources = {
        path.relative_to(ROOT).as_posix()
        for package in ("ggrt", "ggrt_cuda")
        for path in (ROOT / package).rglob("*")
        if path.suffix in (".py", ".cu", ".cuh", ".typed")
    }
    assert {name for name in files if not name.startswith(about)} == sources
    assert {"ggrt/py.typed", "ggrt/chat/renderer.py", "ggrt_cuda/kernels/matmul.cu"} <= sources
    assert files[about + "licenses/LICENSE"].startswith(b"MIT License")
    assert b"ggrt = ggrt.cli:run" in files[about + "entry_points.txt"]
    assert email.message_from_bytes(files[about + "METADATA"])["License-Expression"] == "MIT"


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    ]
    # Each module has the name of its distribution, up to the first hyphen, but for these.
    modules = {"markdown": "markdown_it", "pyyaml": "yaml"}
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"] + extras}
    declared = {modules.get(name, name) for name in declared}
    imported = {
        name.partition(".")[0]
        for path in ROOT.glob("ggrt*/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (
            [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
        )
    }
    assert imported - declared - sys.stdlib_module_names == {"ggrt", "ggrt_cuda"}
