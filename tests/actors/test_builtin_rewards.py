import pytest

import verbatim
from common.config.loading import load_config
from common.errors import InputError
from tests.tiny import assistant
from verbatim.inputs import read_inputs


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("<a>x</a>\n<b>[1]</b>\n", None),
        ("<a>x</a><b>[1]", "</b> is missing"),
        ("<a>x</a><a>y</a><b>[1]</b>", "<a> is repeated"),
        ("<b>[1]</b><a>x</a>", "the tags are out of order"),
        ("<a> </a><b>[1]</b>", "<a> is empty"),
        ("<a>x</a><b>{}</b>", "<b> holds no valid JSON list"),
        ("<a>x</a><b>[NaN]</b>", "<b> holds no valid JSON list"),
        ("<a>x</a><b>['y']</b>", "<b> holds no valid JSON list"),
        ("So: <a>x</a><b>[1]</b>", "there is text outside the tags"),
    ],
)
def test_tag_format_gives_the_reason(text, reason):
    logged = {}
    scores = verbatim.tag_format(
        [text, [assistant(text)], text],
        tags=["<a>", "</a>", "<b>", "</b>"],
        json={"<b>": "list"},
        text_outside=False,
        finish_reasons=["stop", "stop", "length"],
        log_extra=logged.__setitem__,
    )
    assert scores == [reason is None, reason is None, 0]
    assert logged == {"format_error": [reason, reason, "cut off at the token limit"]}


@pytest.mark.parametrize(
    ("said", "answer", "exact", "f1"),
    [
        (" The Eiffel  Tower.", "eiffel tower", 1, 1),
        ("It is Lima", "Lima", 0, 0.5),
        ("«Zürich»", ["Bern", "ZÜRICH"], 1, 1),
        ("A", "A", 1, 1),
        ("the", "A", 0, 0),
        ("", "Lima", 0, 0),
        ("3", 3.0, 1, 1),
        ("100", 100.0, 1, 1),
        ("15", "-1.5", 0, 0),
        ("5", "-5", 0, 0),
        ("C", "C++", 0, 0),
        ("$-5$", "5", 0, 0),
        ("**-5**", "-5", 1, 1),
        ("<5", ">5", 0, 0),
        ("A B", "B", 0, 2 / 3),
        ("Lima", None, None, None),
    ],
)
def test_exact_match_and_f1(said, answer, exact, f1):
    assert (verbatim.exact_match([said], [answer]), verbatim.f1([said], [answer])) == ([exact], [f1])


def test_only_what_is_inside_the_tag_counts():
    said = ["Oslo? <answer>Lima</answer>", "Lima", "<answer>Lima</answer><answer>Oslo</answer>"]
    assert verbatim.exact_match(said, ["Lima"] * 3, inside="<answer>") == [1, 0, 0]


@pytest.mark.parametrize(
    ("said", "answer", "score"),
    [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"2\sqrt{3}", r"\sqrt{12}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("The answer is 1,200.", "3 * 400 = <<3*400=1200>>1200\n#### 1200", 1),
        ("1,200", 1200, 1),
        ("$x^2 + 2x + 1$", "(x+1)^2", 1),
        ("The answer is 12.", 13, 0),
        ("It is 18", 18, 1),
        ("A: 18", 18, 1),
        ("So \\boxed{18}.\n\n#### Check\n3 + 4 = 7", 18, 1),
        ("I do not know", 13, 0),
    ],
)
def test_math_equivalence(said, answer, score):
    assert verbatim.math_equivalence([said], [answer]) == [score]


def test_an_answer_that_is_no_mathematics_is_an_error_and_not_a_zero():
    with pytest.raises(ValueError, match="no mathematics"):
        verbatim.math_equivalence(["1"], [""])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("tag_format", "no tags to look for"),
        ("{function: tag_format, options: {tags: [<a>], json: {<a>: list}}}", "opens no pair"),
        ("{function: tag_format, options: {tags: <a>}}", "options.tags: Input should be a valid list"),
        ("{function: f1, options: {insid: <a>}}", "no option 'insid'; use inside"),
        ("{function: f1, options: {inside: answer}}", "an opening tag"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(project, reward, message):
    with pytest.raises(InputError, match=message):
        read_inputs(load_config(project, [f"rewards=[{reward}]"]), project.parent, "train", [])
