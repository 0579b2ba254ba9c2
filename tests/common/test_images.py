"""Images in rows, under the frozen processor, and in the turns of a conversation."""

import asyncio
import base64
import json
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor

from actors.tools.worker import Toolkit, ToolWorker
from benchmarks.templates import trl_templates
from common import images
from common.chat.conversation import Conversation
from common.chat.demonstrations import demonstration
from common.chat.parts import content_of, parts_of
from common.chat.prompts import prompt_ids
from common.chat.survey import Survey
from common.config import DataConfig, DataSource, ModelConfig
from common.config.objects import named
from common.data.examples import read_examples, unseen_columns
from common.errors import FingerprintError, InputError
from common.image_tokens import images_in
from common.images import ImageFile, as_seen
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from tests.seeing import as_file, asking, context, examples, noise
from tests.tiny import CHATML, assistant, freeze, user, write_rows

PNG, OTHER = as_file(noise(0)), as_file(noise(1, 16, 56))
A, B = ImageFile.of(PNG), ImageFile.of(OTHER)
ENCODED = base64.b64encode(PNG).decode()
URL, PLACE = f"data:image/png;base64,{ENCODED}", {"type": "image"}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b").write_bytes(OTHER)

    def rows(*given, name="rows.jsonl", **settings):
        source = DataSource(files=[str(write_rows(tmp_path / name, given) if given else tmp_path / name)])
        return read_examples(source, DataConfig(train=source, **{"chat": True} | settings))

    return rows


@pytest.fixture
def tokenizer_of(seeing_folder, tmp_path):
    def make(kind="qwen3_vl", template=None, **options):
        (path := tmp_path / "template.jinja").write_text(template or "")
        model = ModelConfig(name=str(seeing_folder(kind)), image_processor=options, chat_template=template and path)
        return Tokenizer(freeze(model))

    return make


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"prompt": "q", "image": "a.png"}, [A, "q"]),
        ({"prompt": "q", "Image": " a.png "}, [A, "q"]),
        ({"prompt": "q", "image": None, "images": ["a.png", "b"]}, [A, B, "q"]),
        ({"prompt": "q", "images": "['a.png', 'b']"}, [A, B, "q"]),
        ({"prompt": "q", "image": {"bytes": None, "path": "a.png"}}, [A, "q"]),
        ({"prompt": "q", "image": URL}, [A, "q"]),
        ({"prompt": "q", "images": []}, ["q"]),
        ({"prompt": "q<image>r<image>", "images": ["a.png", "b"]}, ["q", A, "r", B]),
        ({"prompt": asking("q", PLACE | {"text": None}, "r"), "image": "b"}, ["q", B, "r"]),
        ({"prompt": asking(PLACE | {"image": "b"}, PLACE), "image": URL}, [B, A]),
        ({"prompt": asking({"type": "image_url", "image_url": {"url": URL}})}, [A]),
        ({"prompt": asking({"type": "image", "source": {"type": "base64", "data": ENCODED}})}, [A]),
        ({"prompt": [user("q") | {"images": ["a.png"]}]}, [A, "q"]),
        ({"prompt": "<image>q", "image": "b"}, [B, "q"]),
        ({"prompt": asking("q", PLACE | {"image": "a.png"}), "image": "a.png"}, ["q", A]),
        ({"prompt": asking(PLACE | {"index": 0}, PLACE | {"index": 1}), "images": ["b", URL]}, [B, A]),
        ({"prompt": "q", "system": "<image> is a tag", "image": "a.png"}, [A, "q"]),
        ({"prompt": f"{B} is text", "image": "a.png"}, [A, str(B), " is text"]),
    ],
)
def test_each_shape_of_row_puts_its_images_in_place(read, row, parts):
    assert parts_of(read(row)[0].prompt[-1]) == parts


def test_a_data_sets_images_are_its_files_whether_in_memory_or_in_parquet(read, tmp_path):
    features = datasets.Features({"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    data = datasets.Dataset.from_list([{"prompt": "q", "images": [{"bytes": PNG, "path": None}]}], features)
    data.to_parquet(tmp_path / "rows.parquet")
    named({"data": {"train": data}}, objects := {})
    assert read(name="rows.parquet")[0].images == examples(*next(iter(objects.values())))[0].images == [A]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "no-suffix"}, "there is no image .*no-suffix"),
        ({"image": "deep.tif"}, "has 32-bit values"),
        ({"prompt": "<image>"}, "a place for image 1, but the row has 0"),
        ({"prompt": asking(PLACE | {"index": 1}, PLACE), "images": ["b", URL]}, 'has the "index" 1'),
        ({"image": "gone.png"}, "there is no image .*gone.png"),
        ({"image": "cut.png"}, "the image cut.png is damaged"),
        ({"image": "text.png"}, "text.png is none of PNG, .* begins with b'<html>"),
        ({"image": "moving.gif"}, "has 2 frames"),
        ({"image": "huge.png"}, "huge.png has more than 64 million pixels"),
        ({"image": "data:image/png;base64,A"}, "not valid base64"),
        ({"image": "http://127.0.0.1:1/a.png"}, "is a URL.* data.fetch_images: true"),
        ({"image": "a.png", "images": ["b"]}, "has both 'image' and 'images'"),
        ({"prompt": asking(PLACE, PLACE), "image": "a.png"}, "a place for image 2, but the row has 1"),
        ({"prompt": "<image>", "images": ["a.png", "b"]}, "has 2 images, but its messages have places for 1"),
        ({"prompt": [user("q"), assistant([PLACE]), user("r")], "image": "a.png"}, "is the assistant's"),
        ({"prompt": asking({"type": "video"})}, "not text or an image"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(read, tmp_path, row, cause):
    files = {"cut.png": PNG[:-200], "text.png": b"<html>", "deep.tif": as_file(Image.new("F", (2, 2)), "TIFF")}
    files["moving.gif"] = as_file(noise(0), "GIF", save_all=True, append_images=[noise(1)])
    if row.get("image") == "huge.png":
        files["huge.png"] = as_file(Image.new("1", (9000, 9000)))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"rows\.jsonl:2\b.*{cause}"):
        read({"prompt": "q", "image": "a.png"}, {"prompt": "q"} | row)


def test_an_image_needs_a_chat_and_a_file_within_the_limit(read, monkeypatch):
    with pytest.raises(InputError, match=r"set data\.chat: true"):
        read({"prompt": "q", "image": "a.png"}, chat=False)
    monkeypatch.setattr(images, "MAX_BYTES", len(PNG) - 2)
    with pytest.raises(InputError, match=r"a\.png is over the limit"):
        read({"prompt": "q", "image": "a.png"})


def test_a_column_that_may_name_a_container_is_left_alone_with_a_warning(read):
    rows = read({"prompt": "q", "image": "python:3.12"})
    assert (rows[0].images, rows[0].columns["image"]) == ([], "python:3.12")
    assert "does not see the column 'image'" in next(unseen_columns(rows))


def test_images_in_another_column_are_pointed_out_and_can_be_mapped(read, tmp_path):
    row = {"prompt": "q", "photo": "a.png"}
    assert "write data.columns: {image: photo}" in next(unseen_columns(read(row)))
    assert read(row, columns={"image": "photo"})[0].images == [A]
    assert examples({"prompt": "q", "image": tmp_path / "a.png"})[0].images == [A]
    with pytest.raises(InputError, match=r"row 1: an image is a path, .* not array"):
        examples({"prompt": "q", "image": np.zeros((2, 2, 3))})


@pytest.mark.parametrize(
    ("result", "content"),
    [
        (noise(0), "{}"),
        (["a", 1, noise(0), {"type": "text", "text": "b"}], "a\n1{}b"),
        ([PLACE | {"image": PNG}], "{}"),
        ({"crop": noise(0), "zoom": 2}, "crop:{}zoom:\n2"),
        ([PLACE | {"url": "http://127.0.0.1:1/a.png"}], None),
        (PLACE | {"name": "python", "data": 5}, None),
        (PNG, None),
    ],
)
def test_a_tools_result_is_an_image_only_if_it_holds_one(result, content):
    async def call():
        await (worker := ToolWorker()).load(Toolkit(), 10)
        worker._tools["f"] = lambda: result
        return await worker.call("episode", "f", {})

    found = asyncio.run(call())
    assert found["content"] == (content.format(*found["images"]) if content else str(result))


def test_a_url_is_fetched_once_that_is_allowed(read, tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        assert read({"prompt": "q", "image": f"{root}/a.png?v=1"}, fetch_images=True)[0].images == [A]
        with pytest.raises(InputError, match=r"cannot fetch the image .*404"):
            read({"prompt": "q", "image": f"{root}/gone.png"}, fetch_images=True)
        server.shutdown()


def test_a_row_takes_its_file_along_unless_that_has_changed(read, tmp_path):
    [row] = read({"prompt": "q", "image": "a.png"})
    sent = pickle.dumps(row)
    assert sent.count(PNG) == 1 and PNG not in pickle.dumps(row.for_measuring())
    (tmp_path / "a.png").write_bytes(OTHER)
    assert pickle.loads(sent).images[0].read() == PNG
    with pytest.raises(InputError, match="has changed since the run began"):
        pickle.dumps(row)


def test_an_image_as_people_save_it_is_seen_as_the_clean_one():
    clean = np.asarray(noise(0).convert("L"))
    clean = np.where(clean > 128, 255, clean).astype(np.uint8)
    (turned := Image.Exif())[0x0112] = 6
    files = [
        as_file(Image.fromarray(clean).rotate(90, expand=True), exif=turned),
        as_file(Image.fromarray(clean).rotate(90, expand=True), "TIFF", exif=turned),
        as_file(Image.fromarray(clean.astype(np.uint16) * 257)),
        as_file(Image.fromarray(np.dstack([clean * (clean < 255)] * 3 + [np.uint8(255) * (clean < 255)]))),
        as_file(Image.fromarray(clean).convert("CMYK"), "TIFF"),
        as_file(Image.fromarray(clean), "WEBP", lossless=True),
    ]
    for image in map(ImageFile.of, files):
        assert image.size == image.open().size == (32, 24)
        np.testing.assert_equal(np.asarray(as_seen(image.open())), np.dstack([clean] * 3))


WHOLE = [pytest.param(kind, marks=pytest.mark.cuda_build) for kind in ("qwen3_vl", "qwen2_5_vl", "mistral3")]


@pytest.mark.parametrize("kind", ["idefics3", *WHOLE])  # the others need torchvision
def test_ids_and_pixels_are_those_of_transformers_whole_processor(seeing_folder, tokenizer_of, kind):
    processor = AutoProcessor.from_pretrained(folder := seeing_folder(kind))
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    for image in (noise(0), noise(1, 16, 56), noise(2, 150, 90), noise(3, 9, 9)):
        text = processor.tokenizer.apply_chat_template(
            asking("a ", PLACE, " b"), tokenize=False, add_generation_prompt=True
        )
        theirs, ours = (
            processor(images=[image], text=text, return_tensors="np"),
            context(tokenizer_of(kind), "a ", image, " b"),
        )
        assert list(map(int, ours)) == theirs["input_ids"][0].tolist()
        [processed] = images_in(ours).values()
        np.testing.assert_equal(dict(processed.pixels), {name: theirs[name] for name in processed.pixels})


def test_the_processor_is_part_of_the_fingerprint_and_each_process_tries_it(seeing_folder, tokenizer_of):
    plain = freeze(ModelConfig(name=str(seeing_folder("qwen3_vl"))))
    own, smaller = tokenizer_of().frozen, tokenizer_of(max_pixels=256).frozen
    assert not plain.takes_images and own.differences(plain) == own.differences(smaller) == ["image_processor"]
    assert len(context(Tokenizer(smaller), noise(0))) < len(context(Tokenizer(own), noise(0)))
    fields = own.fields()
    fields["image_processor"]["settings"]["image_processor"]["image_mean"] = [0, 0, 0]
    with pytest.raises(FingerprintError, match="the image processor here gives"):
        Tokenizer(FrozenTokenizer.of(json.dumps(fields).encode()))


def test_an_option_wins_over_the_older_keys_of_a_models_files(seeing_folder, tmp_path):
    shutil.copytree(seeing_folder("qwen3_vl"), folder := tmp_path / "model")
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"min_pixels": 64, "max_pixels": 9000}))
    model = ModelConfig(name=str(folder), image_processor={"size": {"shortest_edge": 64, "longest_edge": 256}})
    [image] = images_in(context(Tokenizer(freeze(model)), noise(0, 64, 64))).values()
    assert (len(image.ids), model.image_processor["size"]["longest_edge"]) == (4, 256)


def test_a_model_or_an_option_that_cannot_work_is_named(model_folder, tokenizer_of):
    with pytest.raises(InputError, match="is a gemma3 model, and images can be given only to"):
        freeze(ModelConfig(name=str(model_folder("multimodal")), image_processor={}))
    with pytest.raises(InputError, match=r"no option 'max_pixel'; use .*max_pixels"):
        tokenizer_of(max_pixel=1)
    with pytest.raises(InputError, match="fails with these options"):
        tokenizer_of(size="large")
    with pytest.raises(InputError, match=r"row 1: .*writes 0 image token\(s\) for 1 image"):
        context(tokenizer_of(template=CHATML), noise(0))
    with pytest.raises(InputError, match=r"row 1: .*refuses an image of 900 x 2"):
        context(tokenizer_of(), noise(0, 900, 2))


def test_text_cannot_spell_an_image_token(tokenizer_of):
    tokenizer = tokenizer_of()
    [token] = tokenizer.encode("<|image_pad|>")
    ids = context(tokenizer, "<|image_pad|>", noise(0))
    assert list(map(int, ids)).count(token) == len(*(image.ids for image in images_in(ids).values()))


def test_a_template_that_takes_only_parts_gets_them_for_text_too(tokenizer_of):
    tokenizer = tokenizer_of("idefics3", trl_templates()["idefics3"])
    [row] = examples({"prompt": [{"role": "system", "content": "Be brief."}, user("q")], "image": PNG})
    assert "System: Be brief.<end_of_utterance>\nUser:<fake_token" in tokenizer.decode(prompt_ids(tokenizer, row))


@pytest.mark.parametrize(
    ("kind", "options"), [("qwen3_vl", {}), ("idefics3", {}), ("idefics3", {"do_resize": False}), ("mistral3", {})]
)
def test_rows_are_measured_exactly_from_their_sizes(tokenizer_of, kind, options):
    sizes = (32, 24), (24, 32), (33, 24), (100, 20), (20, 100)
    rows = examples(
        *({"prompt": "q", "completion": "a", "image": noise(0, *size)} for size in sizes), with_answers=True
    )
    tokenizer = tokenizer_of(kind, **options)
    found = Survey(tokenizer, "buffer", 1000).lengths([row.for_measuring() for row in rows], 20)
    assert found == [demonstration(tokenizer, row).tokens for row in rows]


@pytest.mark.parametrize("history", ["buffer", "template"])
@pytest.mark.parametrize("role", ["tool", "user"])
def test_an_image_in_a_reply_follows_the_sampled_ids(tokenizer_of, history, role):
    tokenizer = tokenizer_of(template=trl_templates()["qwen3_vl"])
    messages, said = [{"role": "user"} | content_of([A, "q"])], [*tokenizer.encode("x"), *tokenizer.stop_ids[:1]]
    conversation = Conversation(tokenizer, messages, [], history)
    for image in (B, A, B):
        reply = {"role": role} | content_of(["see ", image, " <|im_end|>"])
        conversation.extend(said, assistant("x"), [reply])
        messages += [assistant("x"), reply]
    assert conversation.context == Conversation(tokenizer, messages, [], history).context
    assert [own.digest for own in images_in(conversation.context).values()] == [own.digest for own in (A, B, A, B)]
