"""A file trains on the rows and columns that its owner meant, or the run stops with a command for each reading."""

import functools
import itertools
import json
import shlex
from pathlib import Path

import pytest

from sftlib.data.corpus.prepare import prepare
from sftlib.data.encoding import Encoder
from sftlib.settings.data import DataSettings
from tests import tiny
from tests.chats import assistant, user
from tests.processes import printed_commands
from tests.reading import run_here

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{% if enable_thinking %}{% endif %}"
)
TOKENIZER = tiny.tokenizer()
FAR = 520  # rows, which is past any first look at a file
STORY = "The ferry leaves at noon on weekdays."
ASKED = {"question": "When?", "answer": "noon"}
FLOATS = {"question": "Floats?", "choices": ["brick", "cork"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)


@pytest.fixture
def run(capsys):
    return functools.partial(run_here, capsys)


@pytest.fixture
def data(model, run, tmp_path):
    def data(*sources, flags=""):
        """Run `sftlib data --json` on files of the fixtures, on paths, or on lists of rows."""
        arguments = ["data", "--model", model, "--json", *shlex.split(flags)]
        for number, source in enumerate(sources):
            is_rows = isinstance(source, list)
            arguments += [
                "--data",
                tiny.save_rows(tmp_path / f"{number}.jsonl", source) if is_rows else INPUTS / source,
            ]
        return run(arguments)

    return data


def written(sequence):
    """The text of a sequence, with its targets between braces and without its stop tokens."""
    text = ""
    tokens = zip(sequence["input_ids"], sequence["loss_mask"], strict=True)
    for is_target, run in itertools.groupby(tokens, key=lambda token: token[1]):
        words = TOKENIZER.decode([id for id, _ in run]).replace("</s>", "")
        text += f"{{{words}}}" if is_target else words
    return text


def trained(outcome):
    return [written(json.loads(line)["sequences"][0]) for line in outcome.succeeded().out.splitlines()]


def pair(prompt, reply):
    return f"[user]{prompt}[assistant]{{{reply}}}"


def sums(count, **beside):
    return [{"prompt": f"{n}+1?", "completion": f"It is {n + 1}.", **beside} for n in range(count)]


def labelled(*rows, name="label"):
    return [{"prompt": prompt, "completion": reply, name: label} for prompt, reply, label in rows]


SPAM = labelled(*[(f"Mail {n}", "spam", True) for n in range(FAR)], *[(f"Note {n}", "ham", False) for n in range(3)])
NOISY = SPAM + labelled(("Mail 0", "ham", False))
REVIEWS = labelled(("Good film", "It praises the film.", True), ("Dull film", "It finds the film dull.", False))


@pytest.mark.parametrize("rows", [SPAM, SPAM[::-1], NOISY[::-1]], ids=["late", "early", "noisy"])
def test_a_label_that_is_a_class_loses_no_row(rows, data):
    assert trained(data(rows)) == [pair(row["prompt"], row["completion"]) for row in rows]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    ("beside", "words"),
    [
        ({"is_correct": False}, "is_correct is false"),
        ({"Is Correct": "0"}, "Is Correct is 0"),
        ({"weight": 0}, "weight is 0"),
        ({"finish_reason": "length"}, "finish_reason is length"),
        ({"stopReason": "max_tokens"}, "stopReason is max_tokens"),
        ({"prompt": "7+1?", "label": False}, "label is false"),
    ],
)
def test_a_row_that_speaks_against_its_reply_is_left_out_and_counted(beside, words, is_first, data):
    wrong = [{"prompt": "2+9?", "completion": "It is"} | beside]
    outcome = data(wrong + sums(FAR) if is_first else sums(FAR) + wrong)
    assert trained(outcome) == [pair(f"{n}+1?", f"It is {n + 1}.") for n in range(FAR)]
    assert f"{FAR} kept, 1 left out" in outcome.err and f"left out, as its {words}" in outcome.err


def test_a_reply_that_was_cut_is_left_out_wherever_its_log_says_so(data):
    def logged(reply, reason):
        return {"messages": [user("Hi")], "choices": [{"message": assistant(reply), "finish_reason": reason}]}

    rows = [logged("Hello.", "stop"), logged("Hel", "length")]
    rows.append({"messages": [user("Hi"), assistant("He", finish_reason="length")]})
    assert trained(data(rows)) == [pair("Hi", "Hello.")]
    assert len(trained(data(rows, flags="--ignore-field finish_reason"))) == 3


ON_STORY = pair(f"Context: {STORY} Question: When?", "noon")
MEANINGS = [
    (ASKED | {"system_message": "Be brief."}, "[system]Be brief." + pair("When?", "noon")),
    (ASKED | {"context": STORY, "system": "Be brief."}, "[system]Be brief." + ON_STORY),
    (ASKED | {"document": STORY}, ON_STORY),
    (ASKED | {"context": STORY}, ON_STORY),
    (ASKED | {"reasoning": "It says so."}, pair("When?", "<think>\nIt says so.\n</think>\n\nnoon")),
    (FLOATS | {"answer": "B"}, pair("Floats? (A) brick (B) cork", "B")),
    (FLOATS | {"answer": 0}, pair("Floats? (0) brick (1) cork", "0")),
    (FLOATS | {"answer": 2}, pair("Floats? (1) brick (2) cork", "2")),
    (FLOATS | {"answer": "B", "article": STORY}, pair(f"{STORY}\n\nFloats? (A) brick (B) cork", "B")),
    ({"question": "Floats?", "A": "brick", "B": "cork", "answer": "B"}, pair("Floats? (A) brick (B) cork", "B")),
    ({"prompt": "When?", "completion": "noon", "context": STORY}, pair(f"{STORY}\n\nWhen?", "noon")),
    ({"instruction": "When?", "output": "noon", "documents": [STORY, "Go."]}, pair(f"{STORY}\n\nGo.\n\nWhen?", "noon")),
    ({"messages": [user("When?"), assistant("noon")], "context": STORY}, pair(f"{STORY}\n\nWhen?", "noon")),
    (
        {"messages": [user("Hi"), assistant("Hello"), user("2+2?")], "response": "Four."},
        "[user]Hi[assistant]Hello" + pair("2+2?", "Four."),
    ),
]


@pytest.mark.parametrize(("row", "expected"), MEANINGS, ids=["-".join(row) for row, _ in MEANINGS])
def test_a_column_with_a_usual_meaning_is_used_wherever_its_row_stands(row, expected, data):
    plain = {name: row[name] for name in row.keys() & {"question", "answer", "prompt", "completion", "instruction"}}
    plain |= {"output": "a"} if "output" in row else {}
    others = [plain or {"messages": [user("Hi"), assistant("Hello")]}] * 120
    last, first = trained(data([*others, row])), trained(data([row, *others]))
    assert last[-1] == first[0] == expected and last[:-1] == first[1:]


def test_a_short_passage_among_long_ones_is_used_and_a_title_is_not(data):
    short = ASKED | {"document": "Ferry: noon"}
    assert trained(data([short] * 120 + [ASKED | {"document": STORY}]))[0] == ON_STORY.replace(STORY, "Ferry: noon")
    assert trained(data([short, ASKED | {"document": "doc_7"}])) == [pair("When?", "noon")] * 2


@pytest.mark.parametrize("own", [{"text": "Day {n} was calm."}, {"prompt": "Day {n}?", "completion": "Calm."}])
def test_ids_dates_links_numbers_and_tags_are_passed_over_in_one_line(own, data):
    def row(n):
        beside = {"uuid": f"a-{n}", "date": f"Monday, {n} March 2025 at 10:15", "url": f"https://example.org/{n}"}
        beside |= {"score": n / 2, "weight": n + 1, "tags": ["sea", f"day {n}"], "lang": ("en", "fr")[n % 2]}
        beside |= {"note": "All rights are reserved by the harbour.", "thumbnail": f"{n}.png"}
        return {name: text.format(n=n) for name, text in own.items()} | beside

    outcome = data([row(n) for n in range(8)])
    assert len(trained(outcome)) == 8 and "warning" not in outcome.err
    assert "; not used: uuid, date, url, score, weight, tags, lang, note, thumbnail)" in outcome.err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "python-cells.csv",
            [pair("When does the ferry leave?", "At nine."), pair("Is the café open?", "It's shut on Mondays.")],
        ),
        (
            "python-cells-squad.csv",
            [pair("Context: The lock keeper lives at Fen End. Question: Where does the lock keeper live?", "Fen End")],
        ),
        (
            "q-and-a.csv",
            [
                pair("Is the pool open?", "Until six."),
                pair("I lost my towel.", "Ask at the desk."),
                pair("I love it here.", "Glad to hear it."),
            ],
        ),
    ],
)
def test_a_table_is_read_as_it_was_meant(name, expected, data):
    outcome = data(name)
    assert trained(outcome) == expected and "warning" not in outcome.err


def test_turns_are_read_as_numpy_prints_them_and_other_brackets_stay_text(data):
    printed = "[{'content': 'array(1 2)', 'role': 'user'}\n {'content': \"'a' 'b'\", 'role': 'assistant'}]"
    assert trained(data([{"messages": printed}])) == [pair("array(1 2)", "'a' 'b'")]
    route = '[{"from": "Oslo", "to": "Rome"}]'
    assert trained(data([{"prompt": "['a' 'b']", "completion": route}])) == [pair("['a' 'b']", route)]


BAKER = "A baker has 14 rolls and sells 5. How many are left?"
TICKETS = [{"text": f"Card {n} is late", "queue": ("post", "bank")[n % 2]} for n in range(4)]
CHAT = [{"messages": [user("Hi"), assistant("Hello")]}]
# The sources, the flags, the words of the stop, and the first example that each of its commands trains on.
STOPS = [
    (["image-column.jsonl"], "", "image names pictures", [pair("<image>\nWhat colour is the boat?", "Red.")]),
    (["story-in-body.json"], "", "Body holds text", [pair(BAKER, "9"), pair("How many are left?", "9")]),
    (["story-in-body.json", CHAT], "", "Body holds text", [pair(BAKER, "9"), pair("How many are left?", "9")]),
    (
        ["text-and-label.csv", CHAT],
        "",
        "a prompt for category",
        [pair("My card has not arrived", "delivery"), "M{y card has not arrived}"],
    ),
    ([TICKETS], "", "a prompt for queue", [pair("Card 0 is late", "post"), "C{ard 0 is late}"]),
    ([[{"text": "Dull", "label": 0}], CHAT], "", "a prompt for label", [pair("Dull", "0"), "D{ull}"]),
    (
        [REVIEWS[::-1]],
        "",
        "label may say",
        [pair("Dull film", "It finds the film dull."), pair("Good film", "It praises the film.")],
    ),
    ([sums(FAR) + sums(1, train=False)], "", "train may say", [pair("0+1?", "It is 1.")] * 2),
    (
        [sums(2, label=0)[1:] + sums(1, label=1), CHAT],
        "",
        "label may say",
        [pair("1+1?", "It is 2."), pair("0+1?", "It is 1.")],
    ),
    ([sums(FAR) + sums(1, hint=STORY)], "", "hint holds text", [pair("0+1?", "It is 1.")] * 2),
    (
        [[FLOATS | {"answer": "B", "a1": STORY, "a2": STORY, "photo": "1.png"}, ASKED]],
        "--ignore-field a1",
        "photo names pictures or sounds, and only text can be trained on; a2 holds text",
        [pair(f"{STORY} Floats? (A) brick (B) cork", "B"), pair("Floats? (A) brick (B) cork", "B")],
    ),
    (
        [[ASKED | {"explanation": STORY}, ASKED | {"explanation": "It is on the board."}]],
        "",
        "explanation holds text",
        [pair("When?", STORY), pair("When?", "noon")],
    ),
    (
        [[FLOATS | {"answer": 1}]],
        "",
        "from 0 or from 1",
        [pair("Floats? (0) brick (1) cork", "1"), pair("Floats? (1) brick (2) cork", "1")],
    ),
    (
        [[{"id": "q1", "Frage": "Wann denn?", "Antwort": "Um 9."}], CHAT],
        "",
        "match no format",
        [pair("Wann denn?", "Um 9."), "W{ann denn?}"],
    ),
    ([[{"t": {"en": "cat", "fr": "chat"}}]], "--format pairs", "needs a prompt", [pair("cat", "chat"), "c{hat}"]),
    ([[FLOATS | {"key": "B"}]], "", "match no format", [pair("Floats? (A) brick (B) cork", "B"), "F{loats?}"]),
    ([[{"en": "cat", "fr": "chat"}]], "--prompt-column en", "response is not clear", [pair("cat", "chat")]),
    (
        [[{"prompt": "Plural?", "input": "ox", "completion": "oxen"}]],
        "",
        "in 2 ways",
        [pair("Plural? ox", "oxen"), pair("Plural?", "oxen"), pair("ox", "oxen")],
    ),
    (
        [[CHAT[0] | {"context": "Hi all", "question": "Who?", "answers": ["all"]}], sums(1)],
        "",
        "in 2 ways",
        [pair("Hi all\n\nHi", "Hello"), pair("Context: Hi all Question: Who?", "all")],
    ),
    (
        [CHAT],
        """--chat-template-kwargs '{"enable_thinkng": false}'""",
        "never reads enable_thinkng",
        [pair("Hi", "Hello")] * 2,
    ),
]


@pytest.mark.parametrize(("sources", "flags", "words", "expected"), STOPS, ids=[stop[2][:24] for stop in STOPS])
def test_every_command_that_a_stop_prints_works_when_pasted(sources, flags, words, expected, data, run):
    commands = printed_commands(data(*sources, flags=flags).refused(words))
    assert [trained(run(command))[0] for command in commands] == expected


def test_a_source_with_settings_of_its_own_is_told_which_to_add(model, run, tmp_path):
    config = tmp_path / "run.yaml"
    source = {"source": str(INPUTS / "story-in-body.json"), "format": "pairs", "ignore_field": ["x"]}
    config.write_text(json.dumps({"data": [source]}))
    arguments = ["data", "--model", model, "--json", "--config", config]
    settings = json.loads(run(arguments).refused("Body holds").err.splitlines()[-2].partition("file: ")[2])
    config.write_text(json.dumps({"data": [source | settings]}))
    assert trained(run(arguments))[0] == pair(BAKER, "9")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<s>[INST] Hi [/INST]", "completion": "Hello"},
        {"messages": [user("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"), assistant("Hello")]},
        {"text": "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>"},
    ],
)
def test_text_that_another_template_has_written_stops_the_run(row, data):
    data([row]).refused("line 1: the text is written in another model's chat template")


def test_a_prompt_that_only_mentions_a_marker_is_trained(data):
    assert trained(data([{"prompt": "What is [INST]?", "completion": "A tag"}])) == [pair("What is [INST]?", "A tag")]


def test_a_rows_misspelt_template_variable_is_refused(data):
    data(sums(1, chat_template_kwargs={"enable_thinkng": False})).refused("did you mean enable_thinking?")


def test_skipping_is_advised_only_where_a_row_would_be_left(data):
    empty = [{"prompt": "Hi", "completion": ""}] * FAR
    assert "--on-bad-row" not in data(empty).refused("line 1: the field completion is empty").err
    data(empty + sums(1)).refused("--on-bad-row skip")
    assert trained(data(empty + sums(1), flags="--on-bad-row skip")) == [pair("0+1?", "It is 1.")]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (REVIEWS, [pair("Good film", "It praises the film.")]),
        (SPAM, [pair(f"Mail {n}", "spam") for n in range(FAR)]),
        (sums(1, is_correct=False, weight=0, finish_reason="length"), [pair("0+1?", "It is 1.")]),
        (
            [FLOATS | {"answer": 1, "system_message": "Be brief.", "reasoning": STORY, "image": "1.png"}],
            [pair("Floats?", "1")],
        ),
        ([ASKED] * 100 + [ASKED | {"document": STORY}, ASKED | {"context": STORY}], [pair("When?", "noon")] * 101),
        ([ASKED | {"Body": STORY}, ASKED], [pair("When?", "noon")] * 2),
        ([{"text": "Late", "category": "post"}, {"text": "Dear", "category": "bank"}], ["L{ate}", "D{ear}"]),
        (
            [{"messages": [user("Hi"), assistant("Hel", finish_reason="length"), user("2+2?")], "response": "4"}],
            [pair("Hi", "Hel")],
        ),
        (
            [{"prompt": "[INST] Hi [/INST]", "completion": "[{'role': 'assistant', 'content': 'Hi'}]"}],
            [pair("[INST] Hi [/INST]", "[{'role': 'assistant', 'content': 'Hi'}]")],
        ),
    ],
)
def test_a_run_that_an_earlier_release_began_keeps_its_rows(rows, expected):
    settings = DataSettings(rows, on_bad_row="skip", chat_template_kwargs={"enable_thinkng": False}, data_rules=1)
    encoder = Encoder(tiny.tokenizer(chat_template=TEMPLATE), settings, 1000)
    train = prepare(settings, encoder, 0).train
    assert [written(train.sequences(index)[0].as_json()) for index in range(len(train))] == expected
