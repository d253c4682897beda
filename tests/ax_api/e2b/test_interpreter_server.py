"""The official SDK against the interpreter's server and real kernels. bench/interpreter.py has the rest."""

import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
from e2b import ConnectionConfig, NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from packaging.version import Version

from ax_api.e2b.interpreter.sandbox.address import VARIABLES_HEADER, VISITOR_HEADER
from tests.support.packages import installed

START = "from ax_api.e2b.interpreter.sandbox.server import main; main()"


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    home = tmp_path_factory.mktemp("interpreter")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    environ = {"HOME": str(home), "PATH": os.defpath, "PYTHONPATH": str(installed("pandas==3.0.0"))}
    with subprocess.Popen([sys.executable, "-P", "-c", START, str(port)], cwd=home, env=environ) as server:
        try:
            while not is_up(url):
                assert server.poll() is None
                time.sleep(0.1)
            config = ConnectionConfig(api_key="e2b_00", api_url=url, sandbox_url=url)
            yield Sandbox(
                sandbox_id="local",
                sandbox_domain="localhost",
                connection_config=config,
                envd_version=Version("0.5.7"),
                envd_access_token=None,
                traffic_access_token=None,
            )
        finally:
            server.terminate()


def is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_results_output_and_errors(sandbox):
    first = sandbox.run_code("import sys; word = 'é'; print(word); print('no', file=sys.stderr); word * 2")
    assert (first.text, "".join(first.logs.stdout), "".join(first.logs.stderr)) == ("éé", "é\n", "no\n")
    failed = sandbox.run_code("len(word) / 0")
    assert (failed.error.name, failed.execution_count) == ("ZeroDivisionError", first.execution_count + 1)
    assert "len(word) / 0" in failed.error.traceback
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"


def test_plots_and_data_frames(sandbox):
    code = "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 5]); plt.title('Rise'); plt.show()"
    [plot] = sandbox.run_code(code).results
    assert plot.png.startswith("iVBORw0KGgo") and not plot.is_main_result
    assert (plot.chart.title, plot.chart.elements[0].points) == ("Rise", [(1, 3), (2, 5)])
    [frame] = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1.5, None], 2: ['x', 'y']})").results
    assert frame.data == {"a": [1.5, None], "2": ["x", "y"]} and "<table" in frame.html


def test_output_arrives_while_the_cell_runs(sandbox, tmp_path):
    go = tmp_path / "go"
    code = f"import os, time\nprint('waiting')\nwhile not os.path.exists('{go}'): time.sleep(0.01)\n'ended'"
    assert sandbox.run_code(code, on_stdout=lambda _: go.touch()).text == "ended"


def test_a_time_out_interrupts_the_cell_and_keeps_the_context(sandbox):
    sandbox.run_code("kept = 7")
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", envs={"ONCE": "1"}, timeout=0.5)
    assert sandbox.run_code("import os; kept, os.getenv('ONCE')").text == "(7, None)"


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "import os; print(os.getenv('A', ''), os.environ['HOME'])"), ("bash", 'echo "$A" "$HOME"')],
)
def test_variables_last_for_one_cell_and_stay_text(sandbox, language, code):
    def printed(**envs):
        return "".join(sandbox.run_code(code, language=language, envs=envs).logs.stdout)

    before, awkward = printed(), 'it\'s "$(x)" \\n!'
    assert printed(A=awkward, HOME="/other") == f"{awkward} /other\n"
    assert printed() == before != ""


def test_what_the_endpoint_says_of_a_request(sandbox):
    def post(headers):
        url = f"{sandbox.connection_config.api_url}/execute"
        return httpx.post(url, headers=headers, json={"code": "ran = 1"}, timeout=120, trust_env=False)

    assert post({VISITOR_HEADER: "true"}).status_code == 401
    assert sandbox.run_code("ran").error.name == "NameError"
    assert post({VARIABLES_HEADER: '{"LASTING": "yes"}'}).is_success
    assert sandbox.run_code("import os; os.environ['LASTING']", envs={"LASTING": "no"}).text == "no"
    assert sandbox.run_code("os.environ['LASTING']").text == "yes"


def test_contexts(sandbox, tmp_path):
    context = sandbox.create_code_context(cwd=str(tmp_path))
    assert context.id in [each.id for each in sandbox.list_code_contexts()]
    assert sandbox.run_code("import os; own = os.getcwd(); own", context=context).text == str(tmp_path)
    assert sandbox.run_code("own").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=context).error.name == "KernelDied"
    assert sandbox.run_code("1 + 1", context=context).text == "2"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="use python or bash"):
        sandbox.run_code("1", language="r")
    with pytest.raises(SandboxException, match="not a folder"):
        sandbox.create_code_context(cwd=str(tmp_path / "absent"))
