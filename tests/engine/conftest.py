from tests.inference.conftest import quick_compilation  # noqa: F401
