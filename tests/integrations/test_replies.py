import base64

from cavetrio import Denial, LimitExceeded, Result, ToolFailed
from cavetrio.integrations.replies import word_error, word_output, word_value

PNG = b"\x89PNG\r\n\x1a\n"


def test_long_output_keeps_both_ends_and_a_long_value_is_whole():
    text = word_value(Result("v" * 100_000, stdout=b"start" + b"x" * 1_000_000 + b"end")).text
    value, output = text.split("\n\n")
    assert len(value) == 100_000
    assert output.startswith("stdout:\nstart") and output.endswith("end")
    assert "[970,008 characters left out]" in output and len(output) < 31_000


def test_broken_text_can_be_sent():
    assert word_value(Result("\ud800", stderr=b"\xff")).text == "\\ud800\n\nstderr:\n\\xff"


def test_masking_is_told_as_truncation_is():
    result = Result("****", masked=("value", "out.txt"))
    told = "A secret was masked with asterisks in: 'value', 'out.txt'"
    assert word_value(result).text == f"****\n\n{told}"
    assert told in word_error(ToolFailed("cave_sandbox_tool_failed", "OSError", "", result)).text


def test_a_command_says_how_it_ended():
    replies = [word_output(Result(exit_code=code)) for code in (0, 3, -9)]
    assert [(each.text, each.is_error) for each in replies] == [
        ("exit code 0", False),
        ("exit code 3", True),
        ("killed by signal 9", True),
    ]


def test_only_real_images_are_shown_and_not_too_many():
    displays = (
        {"image/png": "not base64!"},
        {"image/png": 3},
        {"image/png": base64.b64encode(b"html").decode()},
    )
    files = {"fake.png": b"text", "huge.png": PNG + bytes(4_000_000), **{f"{n}.png": PNG for n in range(30)}}
    reply = word_output(Result(displays=displays, files=files))
    assert [image.data for image in reply.images] == [PNG] * 8
    assert "23 images are not shown" in reply.text and "and 12 more" in reply.text


def test_a_limit_is_put_in_terms_of_what_the_model_can_do():
    error = LimitExceeded(
        "cave_sandbox_timeout", "too slow", "raise limits.timeout", Result(stdout=b"so far")
    )
    text = word_error(error).text
    assert text.startswith("Error cave_sandbox_timeout: too slow\n\nstdout:\nso far")
    assert "Do less in one call" in text and "limits.timeout" not in text


def test_a_denial_says_that_retrying_will_not_help():
    result = Result(denials=(Denial("read", "/data", "filesystem: {read: [/data]}"),), truncated=("stdout",))
    text = word_error(ToolFailed("cave_sandbox_tool_failed", "OSError", "", result)).text
    assert "- read '/data' (the rule: filesystem: {read: [/data]})\nRetrying will not help" in text
    assert "for their size: 'stdout'" in text
    assert "It finished, though" in word_value(result).text and "Retrying" not in word_value(result).text


def test_a_display_is_told_in_the_form_that_a_model_can_read():
    displays = (
        {"text/plain": "<HTML object>", "text/html": "<b>bold</b>"},
        {"text/plain": "   a\n0  1", "text/html": "<table>...</table>"},
        {"application/json": {"a": [1]}},
        {"text/plain": "alt.Chart(...)", "text/html": "<script>a library</script>"},
        {"text/plain": "<Figure>", "image/png": base64.b64encode(PNG).decode(), "text/html": "<img>"},
    )
    reply = word_output(Result(displays=displays))
    chart = "alt.Chart(...) cannot be shown here (text/html). "
    chart += "To see it, draw it with matplotlib or display it as a PNG."
    assert reply.text == f'displayed:\n<b>bold</b>\n   a\n0  1\n{{"a": [1]}}\n{chart}\n<Figure>'
    assert [image.data for image in reply.images] == [PNG]
