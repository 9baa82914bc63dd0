"""The shape of the package: who imports whom, what is public, and what the wheel holds."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import jaxattn

ROOT = Path(__file__).parent.parent
INSTALLED_AS = {
    "pallas_kernels": "pallas_kernels",
    "jaxattn": "jaxattn",
    "train": "jaxattn_train",
    "configs": "jaxattn_train/configs",
}

# A module may import from its own row and the rows below it.
LAYERS = [
    ["jaxattn_train"],
    ["jaxattn.cli", "jaxattn.__main__"],
    ["jaxattn.doctor", "jaxattn.server"],
    ["jaxattn.checkpoints"],
    ["jaxattn.architectures", "jaxattn.text"],
    ["jaxattn.engine"],
    ["jaxattn.inference"],
    ["jaxattn.model"],
    ["jaxattn.context_parallel"],
    ["jaxattn.attention", "jaxattn.ops", "jaxattn.loss_scale"],
    ["jaxattn.dtypes"],
    ["jaxattn.hardware"],
    ["jaxattn.utils"],
    ["jaxattn.errors"],
    ["pallas_kernels"],
]
FAMILIES = {"hopper", "turing", "triton", "xla", "cudnn"}


def shipped_files():
    """Each source file and preset, under its path in the wheel."""
    return {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}": path
        for folder, package in INSTALLED_AS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def imports():
    """Yield (module, what it imports) for each import, those inside functions too."""
    for name, path in shipped_files().items():
        if path.suffix != ".py" or name == "jaxattn/__init__.py":  # it names everything, lazily
            continue
        module = name.removesuffix(".py").replace("/", ".")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def layer(name):
    for index, row in enumerate(LAYERS):
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in row):
            return index
    pytest.fail(f"{name} is in no row of LAYERS. Add a new module there; import a name from its own module.")


def test_imports_run_one_way():
    ours = [pair for pair in imports() if pair[1].split(".")[0] in (*INSTALLED_AS, "jaxattn_train")]
    assert ("jaxattn_train.loop", "jaxattn_train.step.TrainState") in ours
    assert [(module, target) for module, target in ours if layer(target) < layer(module)] == []


def test_no_family_imports_another_and_shared_code_imports_none():
    def family(name):
        package, _, rest = name.partition(".")
        return FAMILIES & set(rest.split(".")[:3]) if package == "pallas_kernels" else set()

    kernels = [pair for pair in imports() if pair[0].startswith("pallas_kernels.")]
    assert any(family(target) for _, target in kernels)
    assert [(module, target) for module, target in kernels if family(target) - family(module)] == []


@pytest.mark.parametrize(
    ("prefix", "forbidden"),
    [
        ("pallas_kernels", ("flax",)),
        ("jaxattn.loss_scale", ("jaxattn", "pallas_kernels", "flax", "numpy")),
        ("", ("torch", "transformers", "peft", "tokamax", "openai")),
    ],
)
def test_libraries_stay_out_of_the_modules_that_must_do_without_them(prefix, forbidden):
    used = {target.split(".")[0] for module, target in imports() if module.startswith(prefix)}
    assert "jax" in used
    assert used.isdisjoint(forbidden)


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    declared = {re.split(r"[^\w-]", line)[0].replace("-", "_") for line in project["dependencies"] + extras}
    distribution_of = {"orbax": "orbax_checkpoint", "google": "protobuf", "absl": "absl_py", "jaxlib": "jax"}
    distribution_of["compression"] = "backports"  # in the standard library from Python 3.14
    ours = {*INSTALLED_AS, "jaxattn_train"}
    used = {target.split(".")[0] for _, target in imports()} - ours - sys.stdlib_module_names
    assert {"jax", "matplotlib"} <= used
    assert {distribution_of.get(name, name) for name in used} - declared == set()


def test_importing_jaxattn_imports_no_jax():
    code = "import sys, jaxattn; print(*{'jaxattn', 'jax', 'flax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["jaxattn"]


@pytest.mark.parametrize("name", jaxattn.__all__)
def test_every_public_name_resolves_and_is_documented(name):
    assert getattr(jaxattn, name).__name__ == name
    assert getattr(jaxattn, name).__doc__


def test_the_wheel_holds_every_source_file_and_preset(tmp_path):
    # Built from a copy: setuptools writes into its source, and would pack what an old build left there.
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert {"jaxattn/py.typed", "pallas_kernels/py.typed", "jaxattn_train/configs/default.toml"} <= packed
    assert packed == set(shipped_files())
