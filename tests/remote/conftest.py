import shutil
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.needs import require
from tests.support.servers import WIRES


@pytest.fixture(params=list(WIRES))
def over(request):
    return request.param


@pytest.fixture
def server(serve, sqlite_db):
    return serve(sqlite_db)


@pytest.fixture
def certificate(tmp_path):
    """A self-signed one for 127.0.0.1: its `path`, the `options` to serve it, and `trust` in it."""
    path, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = require(shutil.which("openssl"), "openssl is missing")
    command = [openssl, *request.split(), "-out", path, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return SimpleNamespace(
        path=str(path),
        options=["--tls-cert", path, "--tls-key", key],
        trust=ssl.create_default_context(cafile=path),
    )
