"""What a step shows, by Jupyter's protocols and through libraries' own `show`."""

import base64

import pytest

import cavetrio
from tests.sandbox.steps import step

PLOTLY = "application/vnd.plotly.v1+json"
IPYTHON = "from IPython.display import *\n"
BARS = "import plotly.graph_objects as go; figure = go.Figure(go.Bar(y=[17, 23]))\n"
LINE = "from bokeh.plotting import figure, show; plot = figure(title='Marked'); plot.line([1], [2])\n"


@pytest.fixture(scope="module")
def python():
    with cavetrio.open_sandbox_sync(policy="data") as box, box.session() as session:
        yield session


def shown_by(python, methods):
    return step(python, f"class A:\n  def __repr__(self): return 'A'\n  {methods}\nA()")


@pytest.mark.parametrize(
    ("methods", "forms"),
    [
        ("def _repr_json_(self): return {'a': [1]}", {"application/json": {"a": [1]}}),
        (
            "def _repr_png_(self): return b'png', {'width': 1}",
            {"image/png": base64.b64encode(b"png").decode()},
        ),
        ("def _repr_svg_(self): return b'<svg/>'", {"image/svg+xml": "<svg/>"}),
        (
            "def _repr_mimebundle_(self, include, exclude): return {'text/plain': 'B'}, {}",
            {"text/plain": "B"},
        ),
        (
            "def _repr_mimebundle_(self, **_): return {'a/b': 'c'}\n  def _repr_html_(self): return 'd'",
            {"a/b": "c", "text/html": "d"},
        ),
        ("def _ipython_display_(self): display(1)", {"text/plain": "1"}),
    ],
)
def test_each_protocol_gives_a_bundle(python, methods, forms):
    result = shown_by(python, methods)
    assert (result.displays, result.stderr) == (({"text/plain": "A", **forms},), b"")


@pytest.mark.parametrize(
    "broken",
    ["_repr_png_(self): 1 / 0", "_repr_json_(self): return [object()]", "_ipython_display_(self): 1 / 0"],
)
def test_a_form_that_fails_is_reported_and_spoils_no_other(python, broken):
    result = shown_by(python, f"def {broken}\n  def _repr_html_(self): return 'a'")
    assert result.displays == ({"text/plain": "A", "text/html": "a"},)
    assert b"could not be drawn" in result.stderr


@pytest.mark.parametrize(
    ("code", "kind", "part"),
    [
        (IPYTHON + "display(HTML('<b>a</b>'))", "text/html", "<b>a</b>"),
        (IPYTHON + "display(JSON({'a': 1}))", "application/json", "{'a': 1}"),
        (IPYTHON + "display_markdown('# a', raw=True)", "text/markdown", "# a"),
        (IPYTHON + "display(1); clear_output(); display(2)", "text/plain", "2"),
        (IPYTHON + "display(1, display_id=True).update(Latex('$a$'))", "text/latex", "$a$"),
        (BARS + "figure.show()", PLOTLY, "[17, 23]"),
        (BARS + "figure", "text/html", "[17,23]"),
        (LINE + "show(plot)", "text/html", "Marked"),
        ("import altair; altair.Chart(title='Marked').mark_bar().show()", "text/html", "Marked"),
        ("from PIL import Image; Image.new('RGB', (2, 2)).show()", "image/png", "iVBOR"),
        ("import rich.panel; rich.panel.Panel('Marked')", "text/plain", "Marked"),
    ],
)
def test_what_a_library_shows_comes_back_once(python, code, kind, part):
    result = python.exec(code)
    (bundle,) = result.displays
    assert part in str(bundle[kind])
    assert (result.stdout, result.stderr, result.files, result.denials) == (b"", b"", {}, ())


def test_a_notebooks_progress_bar_goes_to_stderr(python):
    result = python.exec("from tqdm.notebook import tqdm; sum(tqdm(range(4)))")
    assert (result.value, result.displays) == (6, ()) and b"4/4" in result.stderr
