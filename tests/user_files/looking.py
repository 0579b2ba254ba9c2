"""A reward, an environment and an agent that deal in images."""

import base64
from io import BytesIO

import anthropic
import openai
from PIL import Image

import verbatim


def widths(completion_ids, image, log_extra, **others):
    log_extra("width", [own and own.width for own in image])
    return list(range(len(completion_ids)))


class Mirror(verbatim.Environment):
    def reset(self, image, **row):
        self.image = image
        return ["Also:", Image.new("RGB", (16, 16), "red")]

    def step(self, text):
        return ["Turned:", self.image.rotate(90, expand=True), "x" * 50]


def agent(example, base_url, api_key, model, **others):
    """It asks through one protocol, and goes on through another with a second image."""
    client = openai.OpenAI(base_url=f"{base_url}/v1", api_key=api_key)
    said = client.chat.completions.create(model=model, messages=example["prompt"]).choices[0].message.content
    Image.new("RGB", (16, 40), "blue").save(file := BytesIO(), "PNG")
    first, second = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        for data in (example["image"].partition(",")[2], base64.b64encode(file.getvalue()).decode())
    )
    question = {"role": "user", "content": [first, example["prompt"][0]["content"][1]]}
    messages = [question, {"role": "assistant", "content": said}, {"role": "user", "content": [second]}]
    anthropic.Anthropic(base_url=base_url, api_key=api_key).messages.create(
        model=model, messages=messages, max_tokens=4
    )
    try:
        fetched = {"type": "image_url", "image_url": {"url": f"{base_url}/a.png"}}
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": [fetched]}])
    except openai.BadRequestError as error:
        return float("is not fetched or opened" in str(error))
