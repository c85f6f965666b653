import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from lungfish.engine.sampling import Adjuster, sample_on_device, sample_on_host
from lungfish.messages.job import Sampling
from tests.support.engine import Driver, text
from tests.support.models import EOS, tiny_model

CHANCES = np.array([0.05, 0.4, 0.0, 0.1, 0.3, 0.15])
DRAWS = 3000


def logits(rows):
    with np.errstate(divide="ignore"):
        return mx.array(np.tile(np.log(CHANCES) + 7, (rows, 1)).astype(np.float32))


@pytest.mark.parametrize("sampler", [sample_on_host, sample_on_device])
@pytest.mark.parametrize(
    ("rules", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 0, 1, 1, 1]),
        ({"top_k": 3}, [0, 0.4, 0, 0, 0.3, 0.15]),
        ({"top_k": 10**30}, CHANCES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0, 0.3, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0, 0.3, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0, 0.1, 0.3, 0.15]),
        ({"min_p": 1}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_rules_say(sampler, rules, weights):
    drawn = sampler(logits(DRAWS), [Sampling(seed=5, **rules)] * DRAWS, range(DRAWS))
    shares = np.bincount(np.array(drawn), minlength=len(CHANCES)) / DRAWS
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


@pytest.mark.parametrize("ranked", [{"top_k": 20, "top_p": 0.9}, {"top_k": 3, "temperature": 9}, {"top_p": 0.5}])
def test_a_mixed_batch_on_the_device_draws_what_each_row_draws_alone_on_the_host(ranked):
    rules = [{"temperature": 0}, {"temperature": 9}, ranked, {"min_p": 0.1, "temperature": 2}] * 10
    samplings = [Sampling(seed=2**64 - 1 - row, **rule) for row, rule in enumerate(rules)]
    values = mx.array(
        np.random.default_rng(0).normal(0, 2, (len(rules), 5000)).round(1).astype(np.float32)
    )  # Some tie.
    alone = [sample_on_host(values[row][None], [samplings[row]], [row]).item() for row in range(len(rules))]
    assert sample_on_device(values, samplings, range(len(rules))).tolist() == alone


@pytest.mark.parametrize("sampler", [sample_on_host, sample_on_device])
@pytest.mark.parametrize("rest", [0, -np.inf])
@pytest.mark.parametrize("places", [[70, 71, 72, 73], [5, 200, 600, 999]], ids=["together", "apart"])
def test_top_k_finds_its_tokens_among_many_equal_logits(sampler, rest, places):
    row = np.full(1000, rest, np.float32)
    row[places] = [1.1, 1.2, 1.3, 1.4]
    drawn = sampler(mx.array(np.tile(row, (200, 1))), [Sampling(seed=5, top_k=3)] * 200, range(200))
    assert set(drawn.tolist()) == set(places[1:])


def test_noise_favours_no_part_of_a_large_vocabulary():
    drawn = np.array(sample_on_host(mx.zeros((1000, 4096)), [Sampling(seed=seed) for seed in range(1000)], [0] * 1000))
    for part in (drawn // 512, drawn % 8):
        assert np.bincount(part) == pytest.approx([125] * 8, abs=35)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 2, 4]),
        ({"presence_penalty": 1}, [4, -4, 3, 3, 4]),
        ({"frequency_penalty": 1}, [4, -4, 2, 3, 4]),
        ({"logit_bias": {4: -3, 5: 1, -1: 1}}, [4, -4, 4, 4, 1]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(rules, expected):
    adjuster = Adjuster(Sampling(seed=0, **rules), prompt=[0, 1], reply=[2], vocabulary=5)
    adjuster.count(2)
    assert adjuster(mx.array([4.0, -4, 4, 4, 4]), draft=[3]).tolist() == expected


def test_a_penalty_counts_the_token_that_is_still_on_the_device():
    driver = Driver(tiny_model())
    bias = {token: 200 - 25 * rank for rank, token in enumerate(b"abc")}
    assert bytes(driver.generate(text(5), 3, logit_bias=bias, presence_penalty=100)) == b"abc"


def test_a_bias_can_end_a_reply():
    assert Driver(tiny_model()).generate(text(5), logit_bias={EOS: 100}) == [EOS]


def test_another_seed_gives_another_reply():
    driver = Driver(tiny_model())
    assert driver.generate(text(5), temperature=1, seed=1) != driver.generate(text(5), temperature=1, seed=2)


def test_logprobs_are_the_models_own():
    driver = Driver(tiny_model())
    silent, reply = driver.start(text(3)), driver.start(text(8), 6, temperature=1.5, logprobs=3, logit_bias={65: 5})
    driver.finish()
    values = load_model(tiny_model())[0](mx.array([reply.prompt + reply.tokens]))[0, 7:-1]
    expected = np.array(values - mx.logsumexp(values, axis=1, keepdims=True))
    for token, reported, row in zip(reply.tokens, reply.logprobs, expected, strict=True):
        assert reported.chosen == pytest.approx(row[token], abs=1e-4)
        assert reported.top == tuple((best, pytest.approx(row[best], abs=1e-4)) for best in np.argsort(-row)[:3])
    assert silent.logprobs == []
