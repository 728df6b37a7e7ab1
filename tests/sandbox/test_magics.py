"""IPython's `!` and `%` in steps."""

import ast
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cavetrio
from cavetrio.worker.magics.call import expand
from cavetrio.worker.magics.syntax import CALL, UnknownMagic, translate
from tests.sandbox.steps import failure, step

KNOWN = {"!", "!!", "%time", "%%time", "%pip", "%pinfo"}
PYTHON = [
    "x = '''\n!ls\n%time 1\n'''",
    "x = (7\n%time)",
    "x = 7 \\\n%time",
    "x = (1\n!= 2)",
    "print('a = !b')",
    "'a = %time'",
    '"""a = !b\n%%time\n"""',
    "# x = !ls (",
    "x = f'{x!r} %s' % 1  # '''",
    "x %= time",
    "x = 'a\\\n!ls'",
    "x = [\n  # ]\n  1\n  %time\n]",
    "x = '''\npip install a\nlen?\n'''",
    "x = '\x0c\u2028!ls'",
    "",
]
MAGICS = ["!echo it's (", "x = !ls '''", 'a, b = %time f("', "!echo a \\\n  b", "pip install a", "len?"]


@pytest.fixture(scope="module")
def box():
    with cavetrio.open_sandbox_sync(policy="data") as box:
        yield box


@pytest.mark.host_only
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(PYTHON + MAGICS), st.booleans())))
def test_only_magics_are_rewritten_and_every_line_keeps_its_number(parts):
    source, expected = [], []
    for text, is_nested in parts:
        head, indent = (["if x:", "\tpass"], "\t") if is_nested else ([], "")
        lines = (indent + text).split("\n")
        source += [*head, *lines]
        expected += [*head, *(lines if text in PYTHON else [CALL, *[""] * (len(lines) - 1)])]
    translated = translate("\n".join(source), KNOWN)
    assert [CALL if CALL in line else line for line in translated] == (expected or [""])
    ast.parse("\n".join(translated))


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*"!%=x '\"\\\n\n\t(){}#?$\0", "time", "'''"])).map("".join))
def test_any_text_keeps_its_lines_and_what_names_no_variable_is_left_to_the_shell(text):
    try:
        assert len(translate(text, KNOWN)) == text.count("\n") + 1
    except UnknownMagic as error:
        assert "%" in text.split("\n")[error.line - 1]
    assert expand(text, {}) == text or "{{" in text or "$$" in text


@pytest.mark.parametrize(
    ("code", "stdout", "value"),
    [
        ("print(1)\n!echo 2\nprint(3)", "1\n2\n3\n", None),
        ("x = !printf 'a\\nb\\n'\nx, x.s, x.n", "", [["a", "b"], "a b", "a\nb"]),
        ("for n in (1, 2):\n    !echo {n + 1} $n '$n' {n:02}", "2 1 $n 01\n3 2 $n 02\n", None),
        ("def f(word):\n    !echo $word\nf('local')", "local\n", None),
        ("!echo a b | awk '{print $2}'; echo {1..2} ${USER} $USER", "b\n1 2 sandbox sandbox\n", None),
        ("!exit 3\n_exit_code", "", 3),
        ("%mkdir a\n%cd -q a\nhere = %pwd\n%cd -q -\n%ls\nhere[-2:]", "a\n", "/a"),
        ("%env A=b c\n!echo $A\n%env A", "env: A=b c\nb c\n", "b c"),
        ("\n%%bash\nfor a in 1 2; do\n  echo $a\ndone", "1\n2\n", None),
        ("%%capture out\nprint(1)\n!echo 2", "", None),
        ("%matplotlib inline\n%load_ext autoreload\n%autoreload 2\n7\\\n%4", "", 3),
        ("a = 1\n%who\n%reset -f\n'a' in dir()", "a\n", False),
        ("!true\nimport asyncio\nawait asyncio.sleep(0, 5)", "", 5),
        ("r = %timeit -n 2 -r3 -oq 1 + 1\nr.loops, len(r.timings)", "", [2, 3]),
    ],
)
def test_a_magic_does_what_it_does_in_a_notebook(python, code, stdout, value):
    result = python.exec(code)
    assert (result.stdout.decode(), result.value) == (stdout, value)


@pytest.mark.parametrize(
    ("code", "pattern", "value"),
    [
        ("%time x = 6\n%time x * 7", r"(CPU times: .*\nWall time: [\d.]+ .?s\n){2}", 42),
        ("%%time\nimport asyncio\n!true\nawait asyncio.sleep(0.02, 1)", r".*\nWall time: [\d.]+ m?s\n", 1),
        ("%%timeit -n 3 -r 2 a = [1]\nsum(a)", r".* per loop \(.* of 2 runs, 3 loops each\)\n", None),
        ("%prun sorted([2, 1])", r"(?s).*function calls.*sorted.*", None),
        ("len?", r"(?s).*Return the number of items.*", None),
    ],
)
def test_a_magic_that_measures_or_describes_prints_its_report(python, code, pattern, value):
    result = python.exec(code)
    assert re.fullmatch(pattern, result.stdout.decode()) and result.value == value


def test_a_file_is_written_run_and_reloaded(python):
    source = "def f():\n    return {0}\nclass C:\n    def g(self):\n        return {0}"
    assert python.exec("%%writefile m.py\n" + source.format(1)).stdout == b"Writing m.py\n"
    python.exec("%%writefile -a m.py\nimport sys; given = sys.argv[1:]")
    assert python.exec("%run m.py a 'b c'\ngiven").value == ["a", "b c"]
    python.exec("%load_ext autoreload\n%autoreload 2\nfrom m import f, C\nc = C()")
    for number in (2, 3):
        python.exec("%%writefile m.py\n" + source.format(number))
        assert python.exec("f(), c.g()").value == [number, number]
    python.exec("%autoreload 0")
    python.exec("%%writefile m.py\n" + source.format(4))
    assert python.exec("f()").value == 3


def test_output_is_captured_and_markup_is_displayed(python):
    python.exec("%%capture out\nprint(1)\n!echo 2; echo 3 >&2")
    assert python.exec("out.stdout, out.stderr").value == ["1\n2\n", "3\n"]
    assert python.exec("%%html\n<b>a</b>").displays == ({"text/html": "<b>a</b>"},)


@pytest.mark.parametrize(
    ("code", "error", "line"),
    [
        ("!echo a \\\n b\n%pwd\n1 / 0", "ZeroDivisionError", 4),
        ("%%time\nx = 1\n1 / 0", "ZeroDivisionError", 3),
        ("x = 1\n%time 1 / 0", "ZeroDivisionError", 2),
        ("!true\nx = = 1", "SyntaxError: invalid syntax", 2),
        ("x = 1\n%sql select 1", "SyntaxError: there is no magic %sql", 2),
        ("x = 1\n%%time\nx", "SyntaxError: %%time must be the first line", 2),
        ("%load_ext sql", "UsageError: the only extension is autoreload", 1),
        ("x = 1\n%cd --far", "UsageError: %cd: option --far not recognized", 2),
        ("%%bash\nexit 3", "CalledProcessError: Command '%%bash' returned non-zero exit status 3", 1),
    ],
)
def test_a_failure_names_its_line_as_it_was_written(python, code, error, line):
    failed = failure(python, code)
    assert failed.message.startswith(error)
    assert re.findall(r'"<step 1>", line (\d+).*\n +(.*)', failed.traceback)[-1] == (
        str(line),
        code.split("\n")[line - 1],
    )
    assert "cavetrio/" not in failed.traceback and "During handling" not in failed.traceback


def test_python_never_loads_the_magics(python):
    loaded = "\nimport sys; 'cavetrio.worker.magics' in sys.modules"
    assert python.exec("time = 4\n" + "\n".join(PYTHON[:3]) + loaded).value is False
    assert python.exec("%pwd" + loaded).value is True


def test_a_command_gets_the_usual_denial_where_no_program_may_start():
    with cavetrio.open_sandbox_sync() as box, box.session() as python:
        usual = failure(python, "import subprocess; subprocess.run(['ls'])").result.denials
        assert failure(python, "!ls").result.denials == usual != ()
        assert step(python, "%pwd").value == python.directory
