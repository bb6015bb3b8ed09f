"""The resolver beside a brute-force search, over random installs."""

import itertools

from trtsafe.loader.catalog import WINDOWS, group_of
from trtsafe.loader.discover import Copy
from trtsafe.loader.library import Demand, Library
from trtsafe.loader.resolve import Machine, resolve

from hypothesis import given, settings
from hypothesis import strategies as st

# Families of one file each, so that the brute force needs no rule but "every import resolves".
NAMES = [f"{stem}64_10.dll" if WINDOWS else f"lib{stem}.so.10" for stem in ("curand", "cufft", "cusparse", "cudart")]
symbols = st.frozensets(st.sampled_from("abc"))
needs = st.dictionaries(st.sampled_from(NAMES), st.frozensets(st.sampled_from("abc"), max_size=2), max_size=2)
installs = st.fixed_dictionaries(
    {name: st.lists(st.tuples(symbols, needs, st.sampled_from([None] * 5 + ["empty"])), max_size=3) for name in NAMES}
)


def demands(by, wanted):
    return tuple(Demand(by, (name,), tuple(sorted(taken))) for name, taken in wanted.items())


def machine_for(install, reads=None):
    def read(path):
        if reads is not None:
            reads.append(path)
        index, name = path.split("/")
        exports, wanted, defect = install[name][int(index)]
        return Library(demands(path, wanted), exports, defect=defect)

    copies = {
        group_of(name): [Copy(group_of(name), str(index), {name: f"{index}/{name}"}, "") for index in range(len(found))]
        for name, found in install.items()
    }
    return Machine(copies.__getitem__, copies, read, lambda copy: None)


def works(install, picks, wanted, seen=()):
    for name, taken in wanted.items():
        if picks.get(name) is None:
            return False
        exports, further, defect = install[name][picks[name]]
        if defect or not taken <= exports or (name not in seen and not works(install, picks, further, (*seen, name))):
            return False
    return True


@settings(max_examples=600)
@given(installs, needs)
def test_it_finds_a_working_choice_whenever_there_is_one_and_prefers_the_first(install, wanted):
    everything = itertools.product(*([*range(len(install[name])), None] for name in NAMES))
    working = [picks for picks in (dict(zip(NAMES, each)) for each in everything) if works(install, picks, wanted)]
    choice = resolve(machine_for(install), demands("root", wanted)).choice
    assert (choice is not None) == bool(working)
    if choice:
        ours = {next(iter(copy.files)): int(copy.folder) for copy in choice.values()}
        assert works(install, ours, wanted)
        ranks = ([9 if picks[name] is None else picks[name] for name in ours] for picks in working)
        assert list(ours.values()) == min(ranks)


def test_a_dead_end_does_not_try_unrelated_copies_in_combination():
    install, reads = {name: [(frozenset("a"), {}, None)] * 500 for name in NAMES}, []
    wanted = {name: {"b" if name == NAMES[-1] else "a"} for name in NAMES}
    assert resolve(machine_for(install, reads), demands("root", wanted)).choice is None
    assert len(set(reads)) == 503
