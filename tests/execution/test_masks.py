"""Forbidden tokens, against transformers, and the same after a request is resumed anywhere."""

from array import array

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from contracts.requests import Grammar, Penalties, Sampling, ThoughtBudget, Vocabulary
from contracts.steps import NewRequest
from execution.sampling.scores import PendingScores
from tests.support import models
from tests.support.local_engine import LocalEngine

PROMPT = models.random_tokens(20)
THOUGHT = models.THINK, models.END_THINK
LETTERS = Grammar(LLMatcher.grammar_from_regex("[a-c]+"))
A, B, C = models.byte_tokenizer().encode("abc").ids


@pytest.fixture(scope="module")
def engine(tiny):
    engine = LocalEngine(tiny)
    vocabulary = Vocabulary(models.byte_tokenizer().to_str(), models.VOCAB, [models.END], THOUGHT)
    engine.runner.sampler.grammars.learn(vocabulary)
    return engine


def answer(engine, sampling, count=12):
    """Resumed after each of its tokens, as after a fault, the answer goes on alike."""
    [whole] = engine.generate([PROMPT], count, [sampling])
    for known in range(1, count):
        engine.submit(known, PROMPT, count, sampling, answer=array("i", whole[:known]))
    assert all(progress.token == whole[progress.position] for progress in engine.progress())
    return whole


def test_bad_words_are_those_of_transformers(engine, tiny):
    words = []
    for start, end in [(8, 11), (4, 6), (2, 3)]:
        words.append(answer(engine, Sampling(bad_words=tuple(map(tuple, words))))[start:end])
        got = answer(engine, Sampling(bad_words=tuple(map(tuple, words))))
        assert got == models.reference_answer(tiny, PROMPT, 12, bad_words_ids=words)
        assert got[start:end] != words[-1]


def test_only_allowed_tokens_are_drawn(engine, tiny):
    allowed = [7, 31, 32, models.VOCAB - 1]
    expected = models.reference_answer(
        tiny, PROMPT, 12, prefix_allowed_tokens_fn=lambda *_: allowed
    )
    assert answer(engine, Sampling(allowed_tokens=tuple(allowed))) == expected


def test_every_constraint_holds_beside_the_others(engine):
    sampling = Sampling(
        5.0, grammar=LETTERS, allowed_tokens=(A, B, 7), bad_words=((A, A), (B, B), (C,))
    )
    assert answer(engine, sampling) in ([A, B] * 6, [B, A] * 6)


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("already_open", [False, True])
def test_a_thought_is_closed_at_its_budget(engine, budget, already_open):
    sampling = Sampling(
        bias=((models.THINK, 100.0),),
        thought_budget=ThoughtBudget(budget, *THOUGHT, already_open),
    )
    tokens = answer(engine, sampling)
    assert tokens.index(models.END_THINK) == budget + (not already_open)
    assert tokens.count(models.END_THINK) == 1


def test_a_call_ends_a_thought_for_its_grammar_and_its_budget(engine):
    """The letter c stands for the call's opener."""
    sampling = Sampling(
        bias=((C, 100.0),),
        grammar=Grammar(LLMatcher.grammar_from_regex("c(ab){9}"), "open", call_opener=C),
        thought_budget=ThoughtBudget(3, *THOUGHT, already_open=True, call_opener=C),
    )
    assert answer(engine, sampling, 7) == [C, *[A, B] * 3]


def test_a_request_with_no_token_left_ends_alone(engine, tiny):
    engine.submit(0, PROMPT, 5, Sampling(allowed_tokens=(A,), bad_words=((A, A),)))
    engine.submit(1, PROMPT, 5)
    progress = list(engine.progress())
    assert [(p.token, p.finish) for p in progress if p.id == 0] == [(A, None), (None, "stuck")]
    assert [p.token for p in progress if p.id == 1] == models.reference_answer(tiny, PROMPT, 5)


def test_a_row_that_yields_no_token_harms_no_other(engine, monkeypatch):
    sampler, slots = engine.runner.sampler, np.arange(2)
    sampling = Sampling(penalties=Penalties(1.0), grammar=LETTERS, bad_words=((A, A),), logprobs=1)
    for slot in slots:
        sampler.add_request(NewRequest(slot, sampling, 1, array("i", [5])))
    logits, drawn = torch.zeros(2, models.VOCAB), torch.tensor([-1, A], dtype=torch.int32)
    logits[:, A], logits[:, B] = 9, 5
    rows = sampler.prepare(slots, np.array([1, 1]), steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(sampler, "draw", lambda *_: drawn)
        tokens = sampler.sample(logits, rows, 0)
    sampler.score(logits, tokens, rows, scores := PendingScores())
    assert list(scores)[1].top_tokens == [A]
    assert sampler.sample(logits, rows, 1)[1] == B
