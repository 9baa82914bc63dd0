import openai
import pytest

from jaxattn.server.running import serving
from tests.inference.conftest import quick_compilation  # noqa: F401
from tests.server import served


@pytest.fixture(scope="package")
def shared_server(quick_compilation):  # noqa: F811
    with serving(served.model(), served.TOKENIZER, name="org/tiny", max_requests=8, max_queue=248) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Every test must leave it with all of its pages."""
    yield shared_server
    served.until(lambda: served.is_idle(shared_server))


@pytest.fixture
def client(server):
    http = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http
    ) as client:
        yield client


@pytest.fixture
def another(shared_server, monkeypatch):
    """Starts a further server on the idle engine of the first, which spares compiling."""
    monkeypatch.setattr("jaxattn.server.running.Engine", lambda *_, **__: shared_server.engine)
    return lambda **options: serving(None, served.TOKENIZER, **options)
