"""The scheduler under random load, with a stand-in for the device that checks each key it reads."""

import random
import types

import numpy as np
import pytest

from extra.generation import Request, Sampling, decoder
from extra.generation.batch import Form
from extra.generation.sampling import SETTINGS
from extra.generation.scheduler import Scheduler
from extra.generation.speculation import PromptDrafter, is_due, judge

END = 0


def following(text):
    """It depends on all of the text, and yet mostly repeats it, so that some drafts are right."""
    mixed = hash(tuple(text))
    return text[-3] if len(text) > 2 and mixed % 8 else mixed // 8 % 12


class Device:
    """A key is the text up to its position."""

    def __init__(self, geometry, runs_ahead):
        self.geometry, self.runs_ahead, seats = geometry, runs_ahead, geometry.seats
        self.decoding, self.checking = [Form(1), Form(seats)], [Form(1, 4), Form(2, 4)][:seats]
        self.reading = [Form(seats * (seats > 1), 1, geometry.chunk)]
        self.tokens = np.zeros((seats, geometry.row_length), int)
        self.keys, self.results, self.depth = [{} for _ in geometry.windows], [], 4

    def seat(self, seat, settings, tokens):
        self.tokens[seat, SETTINGS : SETTINGS + len(tokens)] = tokens

    def seen(self, batch, group, place):
        """The slots that a token of the step attends to."""
        form, page, window = batch.form, self.geometry.page, self.geometry.windows[group]
        if form.tokens and (high := batch["high"][group, place]) >= 0:
            return batch["keys"][group, batch["low"][group, place] : high + 1]
        row, query = divmod(place, form.queries)
        positions = np.arange(batch["start"][row] + query + 1)[-(window or 0) :]
        return batch["table"][group, row, positions // page] * page + positions % page

    def forward(self, model, batch):
        table, texts, first = self.tokens.reshape(-1), {}, len(self.results)
        if batch.form.queries > 1:
            drafted = batch["draft"] >= 0
            table[batch["source"][drafted]] = batch["draft"][drafted]
        read = table[batch["source"]].tolist()
        for place in np.flatnonzero(batch["slot"][0] >= 0):
            source = batch["source"][place]
            texts[place] = table[source - batch["position"][place] : source + 1].tolist()
            for keys, slots in zip(self.keys, batch["slot"], strict=True):
                keys[slots[place]] = texts[place]
        for place, text in texts.items():
            for group, window in enumerate(self.geometry.windows):
                wanted = [text[: n + 1] for n in range(len(text))][-(window or 0) :]
                assert [self.keys[group][slot] for slot in self.seen(batch, group, place)] == wanted
        places = batch["last"] if batch.form.tokens else range(len(batch["target"]))
        for place, target in zip(places, batch["target"], strict=True):
            self.results.append(following(texts.get(place, [END])))
            if target >= 0:
                table[target] = self.results[-1]
        self.results += read
        return first

    def follow(self, model, batches):
        chosen, read = np.reshape(self.results[-8:], (2, 4))
        batch = batches[3 - np.cumprod(chosen[:-1] == read[1:]).sum()]
        for source in batch["source"][1:]:
            self.tokens.flat[source] = self.tokens.flat[source - 3]
        return self.forward(model, batch)

    def read(self, reported, queue_more):
        results = self.results[:]
        if queue_more and self.runs_ahead:
            queue_more()
        return results, None


def engine_for(chance, monkeypatch):
    windows = chance.choice([[None], [None], [5], [None, 3], [9, 2]])
    config = types.SimpleNamespace(ropes=dict)
    model = types.SimpleNamespace(config=config, cache_devices=list, cache_windows=lambda: windows)
    monkeypatch.setattr(decoder, "_CPU_TOKENS", (chance.choice([4, 16, 64]),))
    sizes = chance.choice([1, 2, 5]), 40, chance.choice([1, 4, 7]), chance.choice([40, 60, 200])
    device = Device(decoder.geometry_for(model, *sizes), chance.random() < 0.7)
    return Scheduler(model, device, True, chance.choice([None, PromptDrafter()]))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 900), marks=pytest.mark.slow)])
def test_random_requests(seeds, monkeypatch):
    for seed in seeds:
        engine, requests = engine_for(chance := random.Random(seed), monkeypatch), []
        for _ in range(15):
            earlier = chance.choice(requests).tokens.tolist() if requests else []
            prompt = earlier[: chance.randrange(60)] + chance.choices(range(1, 12), k=12)
            prompt = prompt[: chance.randint(1, 40)]
            count = chance.randint(1, 41 - len(prompt))
            requests.append(engine.add(Request(prompt, count, Sampling(), 0, [END])))
            for _ in range(chance.choice([0, 0, 1, 3, 20])):
                engine.step(chance.choice([1, 1, 3]))
            if chance.random() < 0.2:
                engine.cancel(chance.choice(requests[-4:]))
        for _ in range(1000):
            engine.step()
        assert not (engine.busy or engine.pages.usage or engine.pages.tables.any()), seed
        for request in requests:
            text, places = request.tokens.tolist(), range(request.prompt_length, request.limit)
            wanted = [following(text[:n]) for n in places[: len(request.reply)]]
            assert request.reply == wanted and END not in wanted[:-1], seed
            assert request.finish == "cancelled" or len(wanted) == len(places) or wanted[-1] == END


def test_misses_put_off_drafts_unless_many_have_helped_or_the_match_is_long():
    new, proven = (Request([*range(20), 1, 2, 3], 9, Sampling(), 0) for _ in range(2))
    judge(proven, 4)
    for request in (new, proven) * 3:
        judge(request, 0)
    assert list(map(PromptDrafter().is_hopeful, (new, proven))) == [False, True]
    new.tokens.extend(range(4, 9))
    assert PromptDrafter().is_hopeful(new) and not is_due(new)
