"""The scheduler and the page pool, against a device that is a dict of tokens."""

import random

import pytest

from jaxattn.engine.pages import PagePool, pages_seen
from jaxattn.engine.request import Request, Settings
from jaxattn.engine.scheduler import Scheduler

PAGE = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 7


def entry(tokens, at, is_long):
    """What a layer caches for a token depends on all before it."""
    return hash((*tokens[: at + 1], is_long))


def alone(prompt, settings):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < settings.max_new_tokens and not settings.eos_ids & {
        *tokens[len(prompt) :]
    }:
        tokens.append(next_token(tokens))
    return tokens


class Machine:
    """Runs a step when it is sent, and reports it one step later, as the engine does."""

    def __init__(self, pages, slots=4, budget=9, most_chunks=2, window=None, window_pages=0, switch=None):
        pools = [PagePool(pages)] * bool(pages) + [PagePool(window_pages, window)] * bool(window)
        limits = {"slots": slots, "budget": budget, "most_chunks": most_chunks, "switch": switch}
        self.scheduler = Scheduler(pools, page_size=PAGE, **limits)
        self.cache, self.newest, self.in_flight, self.computed = {}, {}, [], 0

    def add(self, prompt, count, eos=()):
        request = Request(list(prompt), len(prompt), Settings(max_new_tokens=count, eos_ids=frozenset(eos)))
        self.scheduler.add(request)
        return request

    def step(self):
        scheduler, work = self.scheduler, self.scheduler.schedule().work
        assert sum(x.size for x in work) <= scheduler.budget
        assert sum(x.size > 1 for x in work) <= scheduler.most_chunks
        reads, sent = [], []
        for one in work:
            request, end = one.request, one.start + one.size
            tokens = (
                [*request.tokens, self.newest[request.slot]] if end > len(request.tokens) else request.tokens
            )
            is_long = len(tokens) > (scheduler.switch or len(tokens))
            assert request.is_long == is_long
            for pool, pages in zip(scheduler.pools, request.pages, strict=True):
                for at in range(max(one.start - (pool.window or end) + 1, 0), end):
                    place, wanted = (pool, pages[at // PAGE], at % PAGE), entry(tokens, at, is_long)
                    reads.append((place, wanted))
                    if at >= one.start:
                        self.cache[place] = wanted
            self.computed += one.size
            if one.samples:
                self.newest[request.slot] = next_token(tokens)
                sent.append((one, next_token(tokens)))
        assert all(self.cache[place] == wanted for place, wanted in reads)
        for one, token in self.in_flight:
            if one.attempt == one.request.attempt:
                scheduler.record(one.request, token)
        self.in_flight = sent

    def finish(self):
        for _ in range(10_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        pytest.fail("The scheduler is stuck.")


@pytest.mark.parametrize("seed", range(60))
def test_any_traffic_gives_each_request_its_own_tokens_and_all_pages_back(seed):
    draw = random.Random(seed)
    pages, limits = (
        draw.randint(10, 16),
        (draw.randint(2, 6), budget := draw.randint(6, 20), draw.randint(1, 3)),
    )
    window = draw.choice([1, 2, 4, 5, 11]) if seed % 3 else None  # in no layer, in some, or in all
    window_pages = pages_seen(budget, window or 1, PAGE) + draw.choice([0, 3, 8])
    machine = Machine(pages * (seed % 3 < 2), *limits, window, window_pages, draw.choice([None, 15, 16]))
    prefixes, requests = [draw.choices(range(7), k=size) for size in (0, 6, 13)], []
    for _ in range(150):
        if draw.random() < 0.4:
            prompt = draw.choice(prefixes) + draw.choices(range(7), k=draw.randint(1, 6))
            requests.append(machine.add(prompt, draw.randint(0, 21), eos=[0] * (draw.random() < 0.3)))
        if requests and draw.random() < 0.1:
            machine.scheduler.finish(draw.choice(requests[-8:]), "cancelled")
        machine.step()
    machine.finish()
    for request in requests:
        wanted = alone(request.tokens[: request.prompt_length], request.settings)
        assert request.tokens == (
            wanted[: len(request.tokens)] if request.finish_reason == "cancelled" else wanted
        )
    assert all(pool.free == pool.size for pool in machine.scheduler.pools)
    assert any(request.cached_tokens for request in requests) or window_pages < 8


def test_the_youngest_makes_way_and_finds_its_pages_again():
    machine = Machine(pages=5)
    old, young = machine.add([1] * 4, 12), machine.add([2] * 4, 12)
    while not machine.scheduler.preemptions:
        machine.step()
    assert (machine.scheduler.running, list(machine.scheduler.waiting)) == ([old], [young])
    machine.finish()
    assert young.tokens == alone([2] * 4, young.settings)
    assert machine.computed < 2 * 15 + 8


def test_what_a_preempted_prompt_computed_itself_does_not_count_as_cached():
    machine = Machine(pages=8, budget=5)
    _, young = machine.add([1] * 3, 8), machine.add([2] * 28, 1)
    machine.finish()
    assert (machine.scheduler.preemptions, young.has_shared, young.cached_tokens) == (1, True, 0)


def test_copies_of_a_prompt_and_a_next_turn_compute_only_what_is_new():
    machine = Machine(pages=30, budget=40, most_chunks=3)
    first, *copies = (machine.add(range(9), 8) for _ in range(3))
    machine.step()
    assert ([x.cached_tokens for x in copies], machine.computed) == ([8, 8], 11)
    machine.finish()
    again = machine.add([*first.tokens, 1, 2], 1)
    machine.finish()
    assert again.cached_tokens == 16


@pytest.mark.parametrize("pages", [0, 120])
def test_requests_hold_only_their_windows_and_a_next_turn_finds_its_own(pages):
    machine = Machine(pages, window=6, window_pages=12)
    first, _, _ = (machine.add([token] * 50, 80 + 10 * (token == 1)) for token in (1, 2, 3))
    machine.finish()
    assert (machine.scheduler.preemptions, machine.computed) == (0, 3 * 129 + 10)
    machine.add([4] * 3, 1)
    machine.finish()
    longest = machine.add([*first.tokens[:50], *[5] * 60], 3)  # the pages before its own tokens are gone
    machine.finish()
    again = machine.add([*longest.tokens, 1, 2], 1)
    machine.finish()
    assert (longest.cached_tokens, again.cached_tokens) == (0, 112)


def test_only_a_prefix_with_the_same_longrope_factors_is_shared():
    machine, cached = Machine(pages=30, switch=14), []
    for length, count in ((9, 1), (15, 1), (10, 1), (20, 1), (14, 2)):
        request = machine.add(range(length), count)
        machine.finish()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 8, 12, 8]
    assert machine.computed == 9 + 15 + 2 + 8 + (6 + 3)


def test_a_long_prompt_does_not_hold_up_running_requests():
    machine = Machine(pages=30)
    running = machine.add([1], 20)
    machine.add(range(60), 1)
    for _ in range(6):
        machine.step()
    assert len(running.output) == 5


def test_unused_pages_go_before_remembered_ones_and_a_prefix_from_its_end():
    pool = PagePool(4)
    pages = [pool.take() for _ in range(3)]
    pool.remember(pages[0], b"a")
    pool.remember(pages[1], b"ab")
    pool.release(pages)
    assert [pool.take() for _ in range(3)] == [pages[2], 3, pages[1]]
    assert (pool.find(b"a"), pool.find(b"ab")) == (pages[0], None)
