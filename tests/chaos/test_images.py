"""A reply about an image on a real server: through both SDKs, warm, across kills, and with a tower that fails."""

import shutil

import anthropic
import openai
import pytest
from safetensors.numpy import load_file, save_file

from lungfish.device import device_kind
from lungfish.engine.backends import fast_path_shortfall
from tests.support.drafters import near_copy
from tests.support.server import Server
from tests.support.streams import background, computed, replied, saved
from tests.support.vision import encoded, mlx_vlm_greedy, picture, vision_model

LENGTH = 24
OPENING = "Some words that come first. " * 8
SIZE = 200, 120


def expected(kind, seed, question):
    content = [{"type": "text", "text": OPENING}, {"type": "image"}, {"type": "text", "text": question}]
    prompt, reply = mlx_vlm_greedy(
        vision_model(kind), [{"role": "user", "content": content}], [picture(seed, SIZE)], LENGTH
    )
    return bytes(token for token, _ in reply).decode(), len(prompt)


def chat(server, seed, question, history=(), model="any"):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(picture(seed, SIZE))}"}}
    content = [{"type": "text", "text": OPENING}, image, {"type": "text", "text": question}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        options = {"max_tokens": LENGTH, "temperature": 0, "stream_options": {"include_usage": True}}
        messages = [*history, {"role": "user", "content": content}]
        *chunks, last = client.chat.completions.create(model=model, messages=messages, stream=True, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return (text, last.usage.prompt_tokens), last.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    broken = shutil.copytree(vision_model("idefics3"), home / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file({name: it for name, it in weights.items() if "connector" not in name}, broken / "model.safetensors")
    (home / "models.toml").write_text('[models.broken]\npath = "broken"\n')
    with Server(vision_model("qwen3_5"), home=home, gated=True) as server:
        yield server


def test_the_tower_is_loaded_for_the_first_image_and_every_api_reads_it(server):
    assert server.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]
    idle, (text, tokens) = server.status()["memory"]["weights"], expected("qwen3_5", 1, "What?")
    assert not server.logged("vision tower loaded")
    assert chat(server, 1, "What?") == ((text, tokens), 0)
    assert server.logged("vision tower loaded")
    assert server.status()["memory"]["weights"] > idle

    data = encoded(picture(1, SIZE))
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": OPENING}, image, {"type": "text", "text": "What?"}]}
    ]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        assert client.messages.count_tokens(model="any", messages=messages).input_tokens == tokens
        message = client.messages.create(
            model="any", messages=messages, max_tokens=LENGTH, extra_body={"temperature": 0}
        )
    assert message.content[0].text == text
    content = [
        {"type": "input_text", "text": OPENING},
        {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
    ]
    content.append({"type": "input_text", "text": "What?"})
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        options = {"max_output_tokens": LENGTH, "temperature": 0}
        assert (
            client.responses.create(model="any", input=[{"role": "user", "content": content}], **options).output_text
            == text
        )


def test_a_reply_survives_kills_inside_its_image_and_after_it_and_the_image_is_then_on_disk(server):
    wanted = expected("qwen3_5", 2, "What?")
    assert wanted != expected("qwen3_5", 1, "What?")
    with server.gate(reply=10):
        with server.gate(computed=400):
            future = background(chat, server, 2, "What?")
            server.wait_for(computed(400))
            server.signal("runner")
        server.wait_for(saved(replied(10)))
        server.signal("scheduler")
        server.wait_for(lambda status: "cache" in status and saved(replied(10))(status))
        loads = len(server.logged("vision tower loaded"))
        server.signal("runner")
    reply, cached = future.result()
    assert (reply, cached <= len(OPENING) + 6) == (wanted, True)

    server.wait_healthy()
    reply, cached = chat(server, 2, "Something else?")
    assert (reply, reply[1] - cached) == (expected("qwen3_5", 2, "Something else?"), len("Something else?") + 14)
    assert len(server.logged("vision tower loaded")) == loads


def test_gemmas_image_is_never_cut_by_a_chunk_or_a_kill(tmp_path):
    """Its replies are not all ASCII, so their scores are compared."""
    content = [{"type": "text", "text": OPENING}, {"type": "image"}, {"type": "text", "text": "What?"}]
    folder, image = vision_model("gemma4-mutual"), picture(3, SIZE)
    _, reply = mlx_vlm_greedy(folder, [{"role": "user", "content": content}], [image], LENGTH)
    content[1] = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}}
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": LENGTH,
        "temperature": 0,
        "logprobs": True,
    }

    def scores():
        answer = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]

    with Server(folder, "--draft", near_copy(folder), home=tmp_path, gated=True, env={"ALWAYS_DRAFT": "1"}) as server:
        with server.gate(reply=10):
            future = background(scores)
            server.wait_for(saved(replied(10)))
            server.signal("runner")
        assert future.result() == pytest.approx([score for _, score in reply], abs=2e-4)
        assert len(server.logged("vision tower loaded")) == 1
        [status] = server.status()["models"]
        assert status["drafted_tokens"]
        assert status["steps"] == "fast" or device_kind() != "cpu" or fast_path_shortfall()


def test_a_tower_that_does_not_load_ends_no_conversation(server):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (text, _), _ = chat(server, 1, "What?", history, model="broken")
    assert len(text) == LENGTH
    assert [line["cause"] for line in server.logged("attachments are left out")] == [
        "its vision tower could not be loaded"
    ]
    with pytest.raises(openai.BadRequestError, match="tower could not be loaded"):
        chat(server, 1, "What?", model="broken")
