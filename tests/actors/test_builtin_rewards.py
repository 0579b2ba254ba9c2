import json
import random
from concurrent.futures import ThreadPoolExecutor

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
        *((said, 18, 1) for said in ("18 (rounded)", "18 (US dollars).", "Total = 18 (eggs)", '{"answer": 18}')),
        ("7 (seven)", 7, 1),
        ("17 (rounded)", 18, 0),
        ("18 (x + y)", 18, 0),
        ("So \\boxed{18}.\n\n#### Check\n3 + 4 = 7", 18, 1),
        ("I do not know", 13, 0),
    ],
)
def test_math_equivalence(said, answer, score):
    assert verbatim.math_equivalence([said], [answer]) == [score]


@pytest.mark.parametrize(
    ("answer", "boxed", "score"),
    [
        ("6.2e28", r"6.2\times10^{28}", 1),
        ("3e-6", "0.000003", 1),
        ("1e3", "1000", 1),
        ("2e - 1", "2e-1", 1),
        ("1+2e", "2e+1", 1),
        ("2e - 1", "0.2", 0),
        ("0.2", "2e-1", 1),
        ("-2./7", r"-\frac{2}{7}", 1),
        ("np.arcsin(3/7)", r"\arcsin(3/7)", 1),
        (r"\$27.40", "27.40", 1),
        (r"\$41,\!200", "41200", 1),
        ("odd", r"\text{odd}", 1),
        ("mgh", "mgh", 1),
        ("AC=ATC", "AC=ATC", 1),
        ("y = mx - 3", "y=mx-3", 1),
        (r"$(-\infty, 2) \cup\{5\}$.", r"(-\infty, 2) \cup\{5\}", 1),
        (
            r"\frac{dN}{dt}=\frac{3 L_{\odot}}{c^{2} M_{\odot}} N",
            r"\frac{dN}{dt}=\frac{3 L_{\odot}}{c^{2} M_{\odot}} N",
            1,
        ),
        ("6xyz", "6xyz", 1),
        ("6xyz", "6", 0),
        ("4xy - 3", "4xy-3", 1),
        ("4xy - 3", "3", 0),
        ("3 or 8", "8", 0),
        ("5 million", "5", 0),
        (2e-09, r"5\times10^{-9}", 0),
        ("0.000000002", "0.000000005", 0),
        ("2e-9", r"5\times10^{-9}", 0),
        ("2e-9", r"2\times10^{-9}", 1),
        (r"\frac{1}{3}", "0.333333", 1),
        ("2t", "2", 0),
        ("2t", "2 t", 1),
        ("6ab", "6", 0),
        ("y = mx + c", "y=c+mx", 1),
        ("y = ax -3", "-3", 0),
        ("5 m", "5", 1),
        (r"x = 5\text{ cm}", "5", 1),
        ("18 apples", "18", 1),
        (r"\sqrt{2} meters", "2", 0),
        (r"\frac{1}{2} cups", "0.5", 1),
        ("5 million", "5,000,000", 1),
        (r"5\text{ million}", "5", 0),
        ("3 or 8", "8, 3", 1),
        ("10^{-20}", "10^{-21}", 0),
        ("0", "0.000000005", 0),
        ("(2e-9, 1)", "(5e-9, 1)", 0),
        ("(2e-9, 1)", r"(2\times10^{-9}, 1)", 1),
        ("odd", "even", 0),
        ("2*np.pi", r"2\pi", 1),
        ("x**2+1", "1+x^2", 1),
        (".5", "5", 0),
        ("50 percent", "0.5", 1),
        ("1/300", "0.003333", 1),
    ],
)
def test_the_whole_of_an_answer_is_read(answer, boxed, score):
    said = [rf"So \boxed{{{boxed}}}.", str(answer), rf"So \boxed{{{answer}}}."]
    assert verbatim.math_equivalence(said, [answer] * 3) == [score, 1, 1]


def test_numbers_of_any_size_equal_themselves_and_not_their_neighbours():
    draw = random.Random(0)
    for _ in range(12):
        mantissa, power = round(draw.uniform(1, 9), draw.randint(0, 4)), draw.randint(-40, 40)
        right = [rf"\boxed{{{mantissa} \cdot 10^{{{power}}}}}", f"The answer is {mantissa}0E{power}."]
        near = [rf"\boxed{{{mantissa + 0.1:.4f}\times10^{{{power}}}}}", f"{mantissa}e{power + 1}"]
        for answer in (f"{mantissa}e{power}", float(f"{mantissa}e{power}"), rf"{mantissa}\times10^{{{power}}}"):
            assert verbatim.math_equivalence(right + near, [answer] * 4) == [1, 1, 0, 0], answer


@pytest.mark.parametrize(
    ("reward", "said", "answer", "options", "score"),
    [
        ("math_equivalence", r"<think>Maybe \boxed{12}.</think> The answer is 15.", "12", {}, 0),
        ("math_equivalence", r"<think>Maybe \boxed{12}.</think> The answer is 15.", "15", {}, 1),
        ("math_equivalence", "<think>So far I have 12", "12", {}, 0),
        ("math_equivalence", "So far I have 12", "12", {"prompt_tails": ["assistant\n<think>\n"]}, 0),
        ("math_equivalence", "So far I have 12", "12", {"prompts": ["What is 3 * 4? <think>"]}, 0),
        ("math_equivalence", "It is 12", "12", {"prompt_tails": ["<think>\n\n</think>\n\n"]}, 1),
        ("math_equivalence", "It is 12", "12", {"prompt_tails": ["Use <think> if you like.\n"]}, 1),
        ("math_equivalence", "12", r"<think>\boxed{7}</think>\boxed{12}", {}, 1),
        *(
            (reward, said, "Bern", {}, 1)
            for reward in ("exact_match", "f1")
            for said in (
                "<think>Maybe Oslo.</think>Bern",
                "Maybe Oslo.\n</think>\n\nBern",
                "[THINK]Oslo?[/THINK]Bern",
                "<|channel>thought\nOslo?<channel|>Bern",
                "<|channel|>analysis<|message|>Oslo?<|end|><|start|>assistant<|channel|>final<|message|>Bern",
            )
        ),
        ("exact_match", "<think>I could say <answer>Bern</answer></think>No idea.", "Bern", {"inside": "<answer>"}, 0),
        ("exact_match", "Bern</answer>", "Bern", {"inside": "<answer>", "prompt_tails": ["<answer>"]}, 1),
        ("exact_match", "<think>Bern</think>Oslo", "Bern", {"inside": "<think>"}, 1),
    ],
)
def test_the_answer_is_judged_and_not_the_reasoning(reward, said, answer, options, score):
    assert getattr(verbatim, reward)([[assistant(said)]], [answer], **options) == [score]


@pytest.mark.parametrize(
    ("tail", "said", "has_think_tags", "score"),
    [
        ("<think>\n", "Two pairs.\n</think>\n<answer>4</answer>", True, 1),
        ("<think>\n", "<think>Two pairs.</think><answer>4</answer>", True, 0),
        ("assistant\n", "Two pairs.\n</think>\n<answer>4</answer>", True, 0),
        ("<think>\n\n</think>\n\n", "<answer>4</answer>", True, 1),
        ("<think>\n", "I could say <answer>4</answer>", False, 0),
        ("", "<think>It goes in <answer>.</think><answer>4</answer>", False, 1),
    ],
)
def test_tag_format_counts_what_the_prompt_wrote(tail, said, has_think_tags, score):
    tags = [*(["<think>", "</think>"] if has_think_tags else []), "<answer>", "</answer>"]
    assert verbatim.tag_format([[assistant(said)]], tags, prompt_tails=[tail]) == [score]


@pytest.mark.parametrize(
    ("prompt", "said", "score"),
    [
        ("Reason inside <think></think>", "<answer>4</answer>", 0),
        ("Reason inside <think></think>", "<think>Hm.</think><answer>4</answer>", 1),
        ("Put the result after <answer>", "<think>Hm.</think><answer>4</answer>", 1),
        ("Start with <think>", "<think>Hm.</think><answer>4</answer>", 1),
        ("2+2? <think>", "Hm.</think><answer>4</answer>", 1),
        ("2+2?\n<think>\n", "<think>Hm.</think><answer>4</answer>", 0),
    ],
)
def test_a_plain_prompt_may_only_mention_a_tag(prompt, said, score):
    assert verbatim.tag_format([said], ["<think>", "</think>", "<answer>", "</answer>"], prompts=[prompt]) == [score]


@pytest.mark.parametrize(
    ("prompt", "score"), [("Do not write <think>", 1), ("Capital?\n<think>\n", 0), ("Capital? Assistant: <think>", 0)]
)
def test_a_plain_prompt_opens_the_reasoning_where_an_answer_starts(prompt, score):
    assert verbatim.exact_match(["Bern"], ["Bern"], prompt_tails=[prompt]) == [score]


def start_up(project, reward, answers):
    (project.parent / "train.jsonl").write_text(
        "".join(json.dumps({"prompt": "a", "answer": a}) + "\n" for a in answers)
    )
    read_inputs(load_config(project, [f"rewards=[{reward}]", "data.eval=null"]), project.parent, "train")


def test_answers_that_cannot_be_read_are_counted_at_start_up(project, capsys):
    readable = ["work\n#### 7", "6.2e28", "odd", None, ["1", "2t"]]
    start_up(project, "math_equivalence", readable)
    assert not capsys.readouterr().out
    unreadable = [r"\frac{1}{", r"\frac{1}{", "3 hours 20 minutes", ["1", "see the figure"], "", r"$\frac{1}{$"]
    with ThreadPoolExecutor() as thread:  # where math-verify cannot have its alarm
        thread.submit(start_up, project, "math_equivalence", readable + unreadable).result()
    assert "cannot read the answers of 6 of 11 rows" in (printed := capsys.readouterr().out)
    assert "train.jsonl:6" in printed
    with pytest.raises(InputError, match=r"2 of 2 rows.*train\.jsonl:1"):
        start_up(project, "f1", [{"text": "a"}, " "])


def test_the_check_of_answers_has_a_time_limit_that_plain_numbers_do_not_use(project, capsys, monkeypatch):
    monkeypatch.setattr("verbatim.gold_answers.PARSING_S", 0)
    start_up(project, "math_equivalence", ["x", "x", "y", 3, "work\n#### 1,200"])
    assert "no time to check 2 of" in capsys.readouterr().out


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
        ("{function: judge, options: {model: a}}", "options.base_url: Field required"),
        ("{function: judge, options: {model: a, base_url: localhost}}", "options.base_url"),
        ("{function: judge, options: {api_key: a}}", "no option 'api_key'; use api_key_env"),
        ("{function: reward_model, options: {model: ./gone}}", "there is no folder"),
        ("{function: f1, weight: 1.0e+200}", "weight"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(project, reward, message):
    with pytest.raises(InputError, match=message):
        read_inputs(load_config(project, [f"rewards=[{reward}]"]), project.parent, "train", [])
